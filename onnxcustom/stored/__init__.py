"""What is written to disk: pickles and checkpoints."""
