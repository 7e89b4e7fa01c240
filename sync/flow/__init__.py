"""The handles and states that users hold."""
