"""Each flow's present state as JSON in Redis, for dashboards."""

from .._extras import needs_extra

with needs_extra("redis"):
    from .mirror import Mirror

__all__ = ["Mirror"]
