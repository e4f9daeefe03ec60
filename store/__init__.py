"""The database: trials, promotions and published snapshots."""

from kernelpick.store.queries import Store

__all__ = ["Store"]
