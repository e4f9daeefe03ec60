"""The database: trials, promotions and published snapshots. It only grows."""

from kernelpick.store.queries import Store

__all__ = ["Store"]
