"""Goes first on the path of a program that is recorded."""
