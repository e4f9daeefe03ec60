"""Describing ops, as data."""
