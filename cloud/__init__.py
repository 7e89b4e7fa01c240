"""The aggregator: a fleet's members and its copy of every flow."""

from .aggregator import Aggregator

__all__ = ["Aggregator"]
