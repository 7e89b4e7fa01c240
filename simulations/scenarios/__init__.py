"""What happens in a run: scenario files, the built-in stories and the seeded storm."""
