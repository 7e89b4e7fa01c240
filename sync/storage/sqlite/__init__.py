"""The `Database` protocol on SQLite: transactions, migration and forks. It knows nothing of what the rows mean."""

from .database import FILE_NAME, SqliteDatabase

__all__ = ["FILE_NAME", "SqliteDatabase"]
