"""Recordings as ops: one for each kernel, with the shapes that it was launched at."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import os
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kernelpick.core.errors import InputError, KernelpickError, LeftAloneError
from kernelpick.core.spec.fields import family_of
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import Candidate, Values, content_hash
from kernelpick.engines.launches.declared import Declared, completed
from kernelpick.engines.launches.kernel import TritonKernel
from kernelpick.engines.launches.reading import Launch, Recorded, Recording
from kernelpick.engines.launches.replay import REPLAY, Replay, buffers_of, named_arguments, tolerance_of
from kernelpick.engines.launches.shipped import SHIPPED
from kernelpick.engines.launches.tiles import PROGRAMS, Tiles
from kernelpick.kernels import Inputs, Op, Tolerance, Variant
from kernelpick.kernels.authoring.launch import triton
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.registry import load_module

_META = torch.device("meta")


@dataclass(frozen=True)
class _Run:
    variant: str

    def __call__(self, config: Values, replay: Replay, *tensors: Any) -> None:
        replay.run(Candidate(self.variant, config), tensors)

    def repeatable(self, config: Values, replay: Replay, *tensors: Any) -> None:
        replay.repeat(Candidate(self.variant, config), tensors)


@dataclass(frozen=True, eq=False)
class _RecordedOp(Op):
    described: Any = None

    @functools.cached_property
    def spec(self) -> OpSpec:
        spec: OpSpec = self.described
        return spec

    def is_cold_once(self, arguments: Mapping[str, Any]) -> bool:
        replay: Replay = arguments[REPLAY]
        return replay.has_large_buffer


class Replays:
    """One kernel's. Of the `launches` that have one shape, the most frequent stands for all."""

    def __init__(self, declared: Declared, launches: Sequence[tuple[Recording, Launch]]) -> None:
        self._declared = declared
        spec = declared.spec("")
        self.launches: dict[Values, list[tuple[Recording, Launch]]] = defaultdict(list)
        for recording, launch in sorted(launches, key=lambda pair: -pair[1].count):
            shape = spec.bucketed(spec.shape(declared.shape(_without_values(launch), launch.grid)))
            if shape["tokens"] and all(launch.grid):
                self.launches[shape].append((recording, launch))
        # Of what decides the work, so that recording the same steps again costs no trial.
        chosen = [own[0][1] for own in self.launches.values()]
        work = sorted(content_hash([own.grid, [(view.size, view.blob) for _, view in own.views]]) for own in chosen)
        self.spec = declared.spec(content_hash(work)[:12])
        self._made: weakref.WeakValueDictionary[tuple[Values, str], Replay] = weakref.WeakValueDictionary()

    def _launch(self, shape: Shape) -> tuple[Recording, Launch]:
        if not (found := self.launches.get(Values(shape))):
            raise LeftAloneError("the recording has no launch of this shape")
        return found[0]

    def _inputs(self, shape: Shape, new: Inputs) -> dict[str, Any]:
        """The values are the same for every seed, since they may decide what the launch writes."""
        if new.device.type == "cpu" and not triton.knobs.runtime.interpret:
            raise InputError("a Triton kernel needs a GPU. To try this out on a CPU, set TRITON_INTERPRET=1")
        if (replay := self._made.get(key := (Values(shape), new.device.type))) is None:
            replay = self._made[key] = Replay(self._declared, *self._launch(shape), new.device)
        return {REPLAY: replay, **replay.tensors}

    def _tolerance(self, shape: Shape) -> Tolerance:
        return tolerance_of(self._launch(shape)[1])

    @property
    def op(self) -> Op:
        spec = self.spec
        return _RecordedOp(
            spec.name, spec.summary, spec.fields, [Variant(name, _Run(name)) for name in spec.variants], spec.defaults,
            self._inputs, lambda **arguments: arguments[REPLAY].wanted, self._tolerance,
            cold=self._declared.kernel.parameters, described=spec,
        )  # fmt: skip


def _without_values(launch: Launch) -> dict[str, Any]:
    return named_arguments(launch, [buffer.allocate(shared=False) for buffer in buffers_of(launch, _META)])


def _tokens_tell_the_grid(replays: Replays) -> bool:
    """Whether each family's programs grow with its tokens, at most in proportion, to within a factor of two.

    With a program for each sequence they do not, and the best tile for eight short ones may be the worst for one long.
    """
    seen: dict[Values, set[tuple[int, int]]] = defaultdict(set)
    for shape, launches in replays.launches.items():
        seen[family_of(shape)].update((shape["tokens"], math.prod(launch.grid)) for _, launch in launches)
    pairs = (pair for own in seen.values() for pair in itertools.combinations(sorted(own), 2))
    return all(first <= 2 * second and second * few <= 2 * first * many for (few, first), (many, second) in pairs)


@dataclass
class RecordedKernels:
    """`notes` has, by kernel, why it is left alone or why its declaration is not used."""

    kernels: dict[str, Replays] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def survey(folders: Sequence[Path], names: Sequence[str]) -> RecordedKernels:
    """Imports the modules of those kernels that lie below the modules `names`, and no others."""
    if triton is None:
        raise InputError("a recording needs Triton. Without a GPU: pip install 'kernelpick[cpu]'")
    recordings = list(map(Recording, folders))
    if not torch.cuda.is_available():  # vLLM puts stand-ins in Triton's place, unless it is told to expect no GPU.
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="")
    modules = {Path(name).stem if name.endswith(".py") else name: load_module(name) for name in names}
    own = [value for module in modules.values() for value in vars(module).values() if isinstance(value, Tiles)]
    grouped: dict[tuple[str, str], list[tuple[Recording, Recorded]]] = defaultdict(list)
    for recording in recordings:
        for recorded in recording.kernels:
            grouped[recorded.name, recorded.source].append((recording, recorded))
    found = RecordedKernels()
    for (name, source), group in grouped.items():
        launches = [(recording, launch) for recording, recorded in group for launch in recorded.distinct]
        declarations = [tiles for tiles in (*own, *SHIPPED) if tiles.kernel == name]
        tiles = next((tiles for tiles in declarations if tiles.is_for(source)), None)
        try:
            if not launches:
                raise LeftAloneError(group[0][1].left_alone or "none of its launches was recorded")
            kernel = _imported(group[0][1], modules)
            declared = Declared(kernel, completed(kernel, tiles, _without_values(launches[0][1])))
            replays = Replays(declared, launches)
            if not (tiles and tiles.sizes) and not _tokens_tell_the_grid(replays):
                sizes = {**declared.tiles.sizes, "programs": PROGRAMS}
                replays = Replays(Declared(kernel, replace(declared.tiles, sizes=sizes)), launches)
            found.kernels[name] = replays
        except Exception as error:  # The package's own code, on arguments from a file.
            if isinstance(error, InputError) and tiles in own:
                raise
            cause = error if isinstance(error, KernelpickError) else f"{type(error).__name__}: {error}"
            found.notes[name] = f"left alone: {cause}"
        else:
            if declarations and not tiles:
                found.notes[name] = f"its declaration has lapsed, since its source is now {source}. Its tiles stay"
    return found


def _imported(recorded: Recorded, modules: Mapping[str, ModuleType]) -> TritonKernel:
    name = recorded.module
    # Importing a package's `__main__` would run it.
    if "__main__" in name or not any(f"{name}.".startswith(f"{given}.") for given in modules):
        raise LeftAloneError(f"no --module names it; add --module {name.partition('.')[0]}, or the path of its file")
    kernel = TritonKernel(modules.get(name) or importlib.import_module(name), recorded.attribute, name)
    if kernel.source != recorded.source:
        raise LeftAloneError("its source has changed since it was recorded; record it again")
    return kernel


def recorded_ops(folders: Sequence[Path], names: Sequence[str]) -> dict[str, Op]:
    return {replays.spec.name: replays.op for replays in survey(folders, names).kernels.values()}
