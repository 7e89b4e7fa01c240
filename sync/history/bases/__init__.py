"""Histories that start from a base: where to cut, trimming in place, and fetching and serving bases."""
