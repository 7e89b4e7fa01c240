"""`flowstate demo`, with the devices and the fleet that it starts."""
