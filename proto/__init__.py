"""What is signed and sent: values, nodes, identities and messages. No I/O, and no public names."""
