"""The simulated machines, disks, wires and broker, on which the production code runs."""
