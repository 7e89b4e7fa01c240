"""The aggregator: a fleet's members and its copy of every flow."""

from .aggregator import Aggregator
from .membership import Device

__all__ = ["Aggregator", "Device"]
