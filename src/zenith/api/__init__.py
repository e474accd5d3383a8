"""A file per command: each assembles the parts below it."""
