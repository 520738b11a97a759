"""Facts about a graph: its weights, its logits, and what its outputs are."""
