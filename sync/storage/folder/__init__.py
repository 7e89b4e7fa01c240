"""What lies beside the database: key files, locks, bundles, and the room that is left on the disk."""
