"""The fleet's nats-server: its configuration, its logins and its process.

It asks the aggregator who may log in, and never touches a flow.
"""
