"""Recording in this process, and winners for what was recorded."""

import os
from unittest import mock

from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.spec.fields import family_of
from kernelpick.engines.launches import merging, recorder
from kernelpick.engines.launches.ops import survey
from kernelpick.kernels.runtime import hardware

recorder.start()  # Before any test patches Triton, and then undoes that.


def record(folder, *calls, keep=()):
    """Gives the recording's kernels, as its manifest has them."""
    recorder._recorder.cache_clear()
    with mock.patch.dict(os.environ, merging.prepare(folder, keep)):
        for call in calls:
            call()
    return merging.merge(folder)


def surveyed(folder, *modules):
    with mock.patch.dict(os.environ):
        return survey([folder], [str(module) for module in modules])


def candidate_of(replays, variant, **config):
    return replays.spec.variants[variant].complete(config, CPU)


def winning(*wins, low=1, high=10**6):
    """A snapshot in which each `(replays, candidate)` wins in all the families that were recorded."""
    promotions = [
        Promotion(
            Subject(replays.spec.name, family, CPU, hardware.toolchain_for(CPU)),
            [Winner(low, high, candidate, replays.spec.variants[candidate.variant].source, {})],
        )
        for replays, candidate in wins
        for family in dict.fromkeys(map(family_of, replays.launches))
    ]
    return Snapshot([replays.spec for replays, _ in wins], promotions)
