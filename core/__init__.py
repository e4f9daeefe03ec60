"""The project's words as types, the snapshot, and the one lookup function."""

from kernelpick.core.errors import InputError, KernelpickError, UnknownOpError
from kernelpick.core.lookup.choice import Choice

__all__ = ["Choice", "InputError", "KernelpickError", "UnknownOpError"]
