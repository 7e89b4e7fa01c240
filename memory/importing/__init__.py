"""Reads recorded agent runs."""
