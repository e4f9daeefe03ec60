"""The project's words as types, the snapshot, and the one lookup function."""

from kernelpick.core.choice import Choice
from kernelpick.core.errors import InputError, KernelpickError, UnknownOpError

__all__ = ["Choice", "InputError", "KernelpickError", "UnknownOpError"]
