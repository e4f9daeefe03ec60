"""Running a real engine twice, stock and tuned, and comparing the two."""
