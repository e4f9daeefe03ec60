"""Rows of other engines' tuned files, and how those engines' rules turn them into winners."""
