"""Giving disk back: packing history, evicting what the aggregator has, and removing flows."""
