"""The default sampler: a Gaussian process that ranks the valid, unmeasured candidates."""

from kernelpick.tuner.search.surrogate.ranker import Hint
from kernelpick.tuner.search.surrogate.sampler import SurrogateSampler

__all__ = ["Hint", "SurrogateSampler"]
