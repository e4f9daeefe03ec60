"""The kernel that measures the memory floor."""
