"""One configurable decoder, its parts, and adapters."""
