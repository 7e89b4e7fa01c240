"""The `Database` protocol on PostgreSQL, and copying a fleet's tables to and from it.

It may import `sync/storage`, and knows nothing of what the rows mean.
"""
