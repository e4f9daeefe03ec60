"""One family's measurements."""
