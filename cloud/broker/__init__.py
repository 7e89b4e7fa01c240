"""The fleet's nats-server: its configuration, its logins and its process."""
