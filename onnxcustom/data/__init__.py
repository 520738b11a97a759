"""What users pass as X and y, read as rows and batches."""
