"""The parts of the running service: its event loop, queue, HTTP port, health, metrics and logs."""
