"""Code that several ops use."""
