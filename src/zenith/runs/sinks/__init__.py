"""Other programs that get a run's metrics. Each is called on a courier's thread, and may fail or hang."""
