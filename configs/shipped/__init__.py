"""The shipped snapshots, one for each op, written by `scripts/ship.py`."""
