"""From a user's file to a `Function`, and weights back into that file."""
