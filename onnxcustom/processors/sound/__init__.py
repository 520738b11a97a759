"""Sound as X: clips, and the features that a model takes of them."""
