"""The client that inference engines embed."""

from kernelpick.core import Choice, InputError, UnknownOpError
from kernelpick.core.lookup.family_choice import FamilyChoice
from kernelpick.resolver.client import Resolver
from kernelpick.resolver.sources import PinError

__all__ = ["Choice", "FamilyChoice", "InputError", "PinError", "Resolver", "UnknownOpError"]
