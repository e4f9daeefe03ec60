"""AITER's files."""
