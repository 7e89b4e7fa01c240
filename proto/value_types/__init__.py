"""What `proto/values.py` needs to know of single types, and of the size of a value."""
