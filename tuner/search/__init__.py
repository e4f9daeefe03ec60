"""Proposing candidates."""
