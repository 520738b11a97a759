"""One processor for each kind of X, which turns it into columns for the inputs of a model."""
