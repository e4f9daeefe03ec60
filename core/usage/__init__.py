"""What engines ask, and how much of it is tuned."""
