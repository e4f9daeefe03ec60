"""Serving a call."""
