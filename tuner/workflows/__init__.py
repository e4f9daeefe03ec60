"""The wiring of one command each."""
