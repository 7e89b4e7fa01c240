"""Builds what the model is shown within a budget."""
