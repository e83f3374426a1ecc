"""Getting into a run: the checks, founding it, and starting a node."""
