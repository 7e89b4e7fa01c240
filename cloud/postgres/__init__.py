"""The node store on PostgreSQL."""
