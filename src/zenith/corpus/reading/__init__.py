"""From locations to rows: whatever the container and however it was saved."""
