"""What an op is defined with."""
