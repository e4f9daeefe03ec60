"""Answering from a snapshot."""
