"""A job that carries its own supervisor."""
