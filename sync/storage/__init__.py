"""All SQL and files: tables, their migrations, keys and locks."""
