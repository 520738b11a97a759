"""One training step as a graph, and the session that takes it."""
