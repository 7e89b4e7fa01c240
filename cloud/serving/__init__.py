"""The parts of the running service: its event loop, queue, HTTP port, health, metrics and logs.

They reach the aggregator through `Aggregator.internal`, hold none of its rules, and write nothing to its database.
"""
