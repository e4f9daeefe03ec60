"""The client that inference engines embed."""

from kernelpick.core import Choice, InputError, UnknownOpError
from kernelpick.resolver.client import Resolver

__all__ = ["Choice", "InputError", "Resolver", "UnknownOpError"]
