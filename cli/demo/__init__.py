"""`flowstate demo`, with the devices and the stage that it runs on."""
