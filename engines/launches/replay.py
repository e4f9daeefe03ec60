"""Making a recorded launch again: what it writes, putting that back, and whether its output can judge a candidate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelpick.core.errors import LeftAloneError, UnsuitedError
from kernelpick.core.spec.checks import STOCK
from kernelpick.core.values import Candidate, Values
from kernelpick.engines.decorator.definition import Kwargs, check_grid
from kernelpick.engines.decorator.tolerances import UsualTolerance, usual_tolerance
from kernelpick.engines.launches.arguments import decode, dtype_named
from kernelpick.engines.launches.buffers import ROW_BYTES, Buffer, row_hashes, rows_of, view_of
from kernelpick.engines.launches.declared import Declared
from kernelpick.engines.launches.reading import Launch, Recording
from kernelpick.kernels.authoring.launch import triton
from kernelpick.kernels.authoring.tensors import bits
from kernelpick.kernels.authoring.tolerance import Deviation, Tolerance

_STOCK = Candidate(STOCK, Values())
# Among an op's arguments. No parameter of a kernel can have these names.
REPLAY, _ELSEWHERE = "the replay", "the sum of what the stock launch leaves unwritten"
# A larger input is not worth copies.
_MAX_ROTATED_BYTES = 256 << 20
_STOCK_RUNS = 3


class _OnWritten(UsualTolerance):
    """Its reference is two rows: what is wanted, and what was there before. Only what either side changed counts."""

    def compare(self, output: torch.Tensor, reference: torch.Tensor) -> Deviation:
        wanted, before = bits(reference)
        written = (bits(output) != before) | (wanted != before)
        got, wanted = output, wanted.view(output.dtype)
        if output.is_floating_point():
            # Rounding errors follow a row's own size. Attention's first rows in a long prefill are ten times the rest.
            written, got, wanted = (own.view(-1, ROW_BYTES // output.element_size()) for own in (written, got, wanted))
            sums = wanted.double().nan_to_num(0, 0, 0).mul_(written).square_().sum(1, keepdim=True)
            counts = written.sum(1, keepdim=True).clamp_(min=1)
            scale = (sums / counts).clamp_(min=sums.sum() / counts.sum()).sqrt_().clamp_(min=max(self.scale, 1e-300))
            got, wanted = got.double() / scale, wanted.double() / scale
        return Tolerance(self.worst, self.rms, 1).compare(got[written], wanted[written])


def tolerance_of(launch: Launch) -> Tolerance:
    usual = usual_tolerance([dtype_named(view.dtype) for _, view in launch.views])
    return _OnWritten(usual.worst, usual.rms)


@dataclass
class _Written:
    """The `rows` of a buffer that the stock launch changes, and what they held `before` it."""

    place: int
    buffer: Buffer
    rows: torch.Tensor
    before: torch.Tensor
    is_restored: bool = True

    @property
    def name(self) -> str:
        return f"{self.buffer.name}, as written,"


def named_arguments(launch: Launch, memory: Sequence[torch.Tensor]) -> Kwargs:
    return {name: decode(value, lambda v: view_of(memory[v.buffer], v)) for name, value in launch.arguments.items()}


def buffers_of(launch: Launch, device: torch.device) -> list[Buffer]:
    buffers: list[Buffer] = []
    for place, nbytes in enumerate(launch.buffers):
        own = [(name, view) for name, view in launch.views if view.buffer == place]
        name = own[0][0] if own else ""
        name += f"[{place}]" * any(buffer.name == name for buffer in buffers)
        buffers.append(Buffer(name, nbytes, [view for _, view in own], device))
    return buffers


def _is_large(buffer: Buffer) -> bool:
    return buffer.nbytes > _MAX_ROTATED_BYTES


class Replay:
    """A launch's inputs that are only read, and small, are arguments of its op, so that timing rotates their copies.

    The other buffers stay here. A checked run fills them anew, and hands over the rows that the stock launch writes.
    """

    def __init__(self, declared: Declared, recording: Recording, launch: Launch, device: torch.device) -> None:
        self._declared, self._launch = declared, launch
        self._buffers, self._written = buffers_of(launch, device), list[_Written]()
        # The largest first, or a small one would split the block that the last family's KV cache has left.
        by_size = sorted(self._buffers, key=lambda buffer: -buffer.nbytes)
        memory = {buffer: buffer.allocate(shared=_is_large(buffer)) for buffer in by_size}
        self._memory = [memory[buffer] for buffer in self._buffers]
        self.has_large_buffer = any(map(_is_large, self._buffers))
        self._own: list[int] = []
        self.wanted: dict[str, torch.Tensor] = {}
        if device.type != "meta":
            triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
            self._study(recording)
        rotated = {b.name: m for place, (b, m) in enumerate(self._pairs()) if place not in self._own}
        outputs = {name: torch.zeros_like(bits(pair[0])).view(pair.dtype) for name, pair in self.wanted.items()}
        self.tensors: Kwargs = dict.fromkeys(declared.kernel.parameters) | rotated | outputs

    def _pairs(self) -> Any:
        return zip(self._buffers, self._memory, strict=True)

    def _study(self, recording: Recording) -> None:
        for tame in (False, True):
            generator = torch.Generator().manual_seed(0)
            for buffer in self._buffers:
                buffer.draw(recording, generator, tame)
            self._find_written()
            outputs = self._checked_run(_STOCK, self._memory)
            before = {w.name: w.before.view(-1).view(w.buffer.dtype) for w in self._written}
            before[_ELSEWHERE] = outputs[_ELSEWHERE]
            self.wanted = {n: torch.stack([bits(own), bits(before[n])]).view(own.dtype) for n, own in outputs.items()}
            if not (why := self._cannot_judge()):
                break
        else:
            raise LeftAloneError(f"{why}. If it needs an argument's real values, record with --keep NAME")
        tolerance = tolerance_of(self._launch)
        for _ in range(_STOCK_RUNS - 1):
            for name, output in (outputs := self._checked_run(_STOCK, self._memory)).items():
                if tolerance.suited_to(output.dtype).compare(output, self.wanted[name]).problem:
                    raise LeftAloneError(f"the stock launch differs from run to run, in {name.split(',')[0]}")
        self._find_restored(outputs)

    def _find_written(self) -> None:
        for buffer, memory in self._pairs():
            buffer.fill(memory)
        hashes = list(map(row_hashes, self._memory))
        self._run(_STOCK, self._memory)
        self._written, self._own = [], []
        for place, (buffer, memory) in enumerate(self._pairs()):
            if len(rows := (row_hashes(memory) != hashes[place]).nonzero().flatten()):
                buffer.fill(memory)
                self._written.append(_Written(place, buffer, rows, rows_of(memory)[rows]))
            is_argument = buffer.name in self._declared.kernel.parameters
            if len(rows) or buffer.is_index or _is_large(buffer) or not is_argument:
                self._own.append(place)

    def _cannot_judge(self) -> str | None:
        says_something = False
        for written in self._written:
            wanted, before = bits(self.wanted[written.name])
            values = wanted[wanted != before].view(written.buffer.dtype).double()
            if 2 * values.isfinite().sum() < len(values) and not values.isneginf().any():
                return f"the stock launch makes most of {written.buffer.name} NaN or infinite"
            says_something |= bool(values.nan_to_num(0, 0, 0).any())
        return None if says_something else f"the stock launch writes {'only zeros' if self._written else 'nothing'}"

    def _find_restored(self, after: dict[str, torch.Tensor]) -> None:
        """An output that a second launch leaves as it is need not be put back. An index always is, without a try."""
        for written in self._written:
            written.is_restored = written.buffer.is_index
        self._timed_run(_STOCK, self._memory)
        for written in self._written:
            again = self._gather(written).view(-1)
            written.is_restored |= not torch.equal(again, after[written.name].view(torch.int64))

    def _gather(self, written: _Written) -> torch.Tensor:
        return rows_of(self._memory[written.place]).index_select(0, written.rows)

    def _checked_run(self, candidate: Candidate, memory: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        for place in self._own:
            self._buffers[place].fill(memory[place])
        self._run(candidate, memory)
        if not self._written:
            return {_ELSEWHERE: torch.zeros(1, dtype=torch.int64)}
        gathered = {written.place: self._gather(written) for written in self._written}
        sums = [rows_of(memory[p]).sum() - (gathered[p].sum() if p in gathered else 0) for p in self._own]
        outputs = {w.name: gathered[w.place].view(-1).view(w.buffer.dtype) for w in self._written}
        return outputs | {_ELSEWHERE: torch.stack(sums)}

    def _timed_run(self, candidate: Candidate, memory: Sequence[torch.Tensor]) -> None:
        for written in self._written:
            if written.is_restored:
                rows_of(memory[written.place]).index_copy_(0, written.rows, written.before)
        self._run(candidate, memory)

    def _run(self, candidate: Candidate, memory: Sequence[torch.Tensor]) -> None:
        kernel, launch, named = self._declared.kernel, self._launch, named_arguments(self._launch, memory)
        if not (kernel.tuner and launch.pick):
            changes, grid = self._declared.changes(candidate, named, launch.grid)
            kernel.layer.run(grid=grid, warmup=False, **named | changes)
            return
        is_stock = candidate.variant == STOCK
        own = launch.pick.tiles if is_stock else kernel.tiles_in(candidate.config)
        config = kernel.config(own, launch.pick.options if is_stock else candidate.config)
        if config is None or own not in launch.grids:
            raise UnsuitedError("its autotuner does not offer these tiles for the recorded launch")
        supplied = {name: value for name, value in named.items() if name not in config.all_kwargs()}
        kernel.tuner.launch(config, (), supplied | {"grid": check_grid(launch.grids[own]), "warmup": False})

    def _given(self, tensors: Sequence[Any]) -> tuple[Kwargs, list[torch.Tensor]]:
        given = dict(zip(self.tensors, tensors, strict=True))
        return given, [m if place in self._own else given[b.name] for place, (b, m) in enumerate(self._pairs())]

    def run(self, candidate: Candidate, tensors: Sequence[Any]) -> None:
        given, memory = self._given(tensors)
        for name, output in self._checked_run(candidate, memory).items():
            if name in given:
                bits(given[name]).copy_(bits(output))

    def repeat(self, candidate: Candidate, tensors: Sequence[Any]) -> None:
        """For timing, after a `run`."""
        self._timed_run(candidate, self._given(tensors)[1])
