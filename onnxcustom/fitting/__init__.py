"""Many steps: the loop, validation, and the trainer that owns a run."""
