"""Text as X: tokenized once, and padded for each batch."""
