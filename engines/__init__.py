"""Other projects' files and kernels, and model configs."""
