"""The web inspector: a JSON API (api.py, models.py) and its page (static/), for a device or an aggregator.

It opens flows through source.py, and never fetches or follows a flow. Its only write resolves a conflict.
"""

from .access import load_token
from .app import create_app

__all__ = ["create_app", "load_token"]
