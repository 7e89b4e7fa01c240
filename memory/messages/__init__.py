"""Messages and steps, and how their words and tokens are counted."""
