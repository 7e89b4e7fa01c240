"""What a run came to, as data and as a page."""
