"""What lies below a trimmed history on the aggregator: its archive, late work, and bringing both back in."""
