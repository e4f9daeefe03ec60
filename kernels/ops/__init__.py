"""The built-in ops, one folder each. A folder's `__all__` becomes part of `kernelpick.kernels`."""
