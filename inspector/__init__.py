"""The web inspector and its JSON API, for a device or an aggregator."""

from .access import load_token
from .app import create_app

__all__ = ["create_app", "load_token"]
