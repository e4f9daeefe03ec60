"""The client that inference engines embed."""

from kernelpick.core import Choice, InputError, UnknownOpError
from kernelpick.core.family_choice import FamilyChoice
from kernelpick.resolver.client import Resolver

__all__ = ["Choice", "FamilyChoice", "InputError", "Resolver", "UnknownOpError"]
