"""The web inspector and its JSON API, for a device or an aggregator."""

from .access import bears_token, load_token
from .app import create_app

__all__ = ["bears_token", "create_app", "load_token"]
