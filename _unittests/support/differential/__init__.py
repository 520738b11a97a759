"""The differential harness: a fit with every optional pass against one with none."""
