"""What to tune."""
