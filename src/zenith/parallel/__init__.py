"""One run on many devices: the mesh, each kind of parallelism, and every collective."""
