"""Which tokens of a batch the results depend on, as masks that are computed when it runs."""
