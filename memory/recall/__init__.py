"""Finds past steps by their words or their meaning."""
