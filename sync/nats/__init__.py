"""The transport: carries the protocol's messages over NATS, and knows nothing of their meaning."""
