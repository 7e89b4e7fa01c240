"""The machinery that devices and the aggregator share. No public names.

From the bottom up: graph; document and storage; history; flow. Beside them, protocol reconciles two replicas and nats
carries its messages. `environment.py` holds the clock, randomness and network that the simulator replaces.
"""
