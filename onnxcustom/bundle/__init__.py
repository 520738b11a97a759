"""A model as it is shipped: its graphs, its weights and its configuration."""
