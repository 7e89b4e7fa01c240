"""Takes personal data out of an update before it is stored."""
