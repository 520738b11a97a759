"""From a `Function` to a session of the runtime."""
