"""Adapters for agent frameworks. Each is an extra, and none is imported until it is asked for."""
