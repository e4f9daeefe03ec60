"""Deciding winners."""
