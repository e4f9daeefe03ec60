"""Checking and timing candidates on this process's device."""

from __future__ import annotations

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelpick.core.errors import InputError, UnsuitedError
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.trial import Status, Trial
from kernelpick.core.values import Candidate, Values
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.launch import triton
from kernelpick.kernels.authoring.op import Op
from kernelpick.kernels.registry import find_ops
from kernelpick.kernels.runtime import hardware
from kernelpick.kernels.runtime.dispatch import use_snapshot
from kernelpick.tuner.child import floor
from kernelpick.tuner.child.check import Case, CheckResult, slack_of
from kernelpick.tuner.child.failures import DeviceSpoiled, summarise
from kernelpick.tuner.child.jobs import (
    BytesJob,
    FinalJob,
    FirstCallJob,
    Floor,
    FloorJob,
    GpuCountJob,
    Job,
    ListJob,
    MachineJob,
    ShapeJob,
    TrialJob,
)
from kernelpick.tuner.child.machine import Machine
from kernelpick.tuner.child.sizer import call_bytes
from kernelpick.tuner.child.stock import Stock, memory_bytes
from kernelpick.tuner.child.timing import MAX_CALLS, GpuTimer, Positional, Timer, cpu_cache_bytes
from kernelpick.tuner.child.warming import warm_triton
from kernelpick.tuner.effort import EFFORT


class _Failed(Exception):
    def __init__(self, trial: Trial) -> None:
        self.trial = trial


class Measurer:
    """`note` names the candidate about to run, or None while the op's own code does, so a death is blamed rightly."""

    def __init__(self, note: Callable[[Any], None], modules: Sequence[str], use_gpu: bool | None, graphs: bool) -> None:
        self._note = note
        self._ops = find_ops(modules)
        if use_gpu and not torch.cuda.is_available():
            raise InputError("torch sees no such GPU. Run `kernelpick doctor`, or tune with --devices cpu")
        self._device = "cuda" if use_gpu is not False and torch.cuda.is_available() else "cpu"
        self._interpreted = bool(triton and triton.knobs.runtime.interpret)
        if self._device == "cuda" and (triton is None or self._interpreted):
            cause = (
                "Triton is not installed"
                if triton is None
                else "TRITON_INTERPRET is set, and interpreted times mean nothing"
            )
            raise InputError(f"cannot tune on the GPU: {cause}. Run `kernelpick doctor`")
        self._graphs = graphs
        self._await_triton = warm_triton() if self._device == "cuda" else lambda: None
        self._floors_us: dict[int, float] = {}
        self._snapshot: str | None = None

    @functools.cached_property
    def _timer(self) -> Timer:
        if self._device == "cpu":
            return Timer(cpu_cache_bytes(), memory_bytes("cpu"))
        return GpuTimer(hardware.cache_bytes_of(0), memory_bytes("cuda"), self._graphs)

    @functools.cached_property
    def _stock(self) -> Stock:
        return Stock(self._device, self._timer)

    def run(self, job: Job[Any]) -> Any:
        if isinstance(job, ShapeJob) and job.snapshot and job.snapshot != self._snapshot:
            use_snapshot(Snapshot.from_json(job.snapshot, "the tuner's snapshot"))
            self._snapshot = job.snapshot
        return self._do(job)

    @functools.singledispatchmethod
    def _do(self, job: Job[Any]) -> Any:
        raise TypeError(f"a measuring child cannot do {job}")

    @_do.register
    def _describe(self, job: MachineJob) -> Machine:
        target = hardware.target_of(0 if self._device == "cuda" else -1)
        specs = {name: op.spec for name, op in self._ops.items()}
        machine = Machine(target, hardware.toolchain_for(target), specs, self._timer.mode, self._timer.cache_policy)
        machine = replace(machine, memory_bytes=memory_bytes(self._device), interpreted=self._interpreted)
        if self._device == "cpu":
            return machine
        reported = torch.cuda.get_device_properties(0)
        lds_bytes = getattr(reported, "shared_memory_per_block_optin", 0) or target.facts["lds_bytes"]
        return replace(machine, lds_bytes=lds_bytes, device_id=str(reported.uuid))

    @_do.register
    def _gpu_count(self, job: GpuCountJob) -> int:
        return torch.cuda.device_count() if self._device == "cuda" else 0

    @_do.register
    def _bytes(self, job: BytesJob) -> int | None:
        return call_bytes(self._ops[job.op], job.shape)

    @_do.register
    def _list(self, job: ListJob) -> list[Candidate]:
        return self._ops[job.op].listed(job.variant, job.shape)

    @_do.register
    def _first_call(self, job: FirstCallJob) -> None:
        op = self._ops[job.op]
        self._await_triton()
        arguments = self._stock.get(op, job.shape).case.arguments()
        # The trial that follows meets the same failure, and reports it.
        with contextlib.suppress(_Failed), self._blaming(op, job.candidate, job.shape) as (run, _):
            run(*arguments.values())

    @_do.register
    def _trial(self, job: TrialJob) -> Trial:
        op, candidate = self._ops[job.op], job.candidate
        case, calls = self._stock.get(op, job.shape)
        try:
            with self._blaming(op, candidate, job.shape) as (run, blank):
                trial = _passed(blank, case, case.check(run, slack_of(op, candidate, job.shape)))
                batch = self._batch(_timed(op, candidate), calls, EFFORT.search_sample_us)
                replay = self._timer.record(_timed(op, candidate), batch)
                samples = [self._timer.sample_us(replay, len(batch)) for _ in range(EFFORT.first_samples)]
                while min(samples) <= job.hopeless_us and len(samples) < EFFORT.search_samples:
                    samples.append(self._timer.sample_us(replay, len(batch)))
                return replace(trial, samples_us=_rounded(samples))
        except _Failed as failed:
            return failed.trial

    @_do.register
    def _final(self, job: FinalJob) -> list[Trial]:
        op, shape, candidates = self._ops[job.op], job.shape, job.candidates
        usual, calls = self._stock.get(op, shape)
        cases = [usual, self._stock.new_case(op, shape, edge_cases=True)]
        trials, lengths = {}, []
        for candidate in candidates:
            try:
                with self._blaming(op, candidate, shape) as (run, blank):
                    trials[candidate] = self._check_replays(run, blank, cases, slack_of(op, candidate, shape))
                    lengths.append(len(self._batch(_timed(op, candidate), calls, EFFORT.final_sample_us)))
            except _Failed as failed:
                trials[candidate] = failed.trial
        # One length for all, so that they bear the same share of a replay's own cost.
        batch = calls[: round(statistics.median(lengths))] if lengths else []
        replays: dict[Candidate, Any] = {}
        samples: dict[Candidate, list[float]] = {c: [] for c in candidates if trials[c].status == "ok"}
        for turn in range(job.rounds):
            # Each round goes the other way, so that a drifting clock favours no one.
            for candidate in list(samples)[:: -1 if turn % 2 else 1]:
                try:
                    with self._blaming(op, candidate, shape):
                        if candidate not in replays:
                            replays[candidate] = self._timer.record(_timed(op, candidate), batch)
                        samples[candidate].append(self._timer.sample_us(replays[candidate], len(batch)))
                except _Failed as failed:
                    trials[candidate] = failed.trial
                    del samples[candidate]
        return [replace(trial, samples_us=_rounded(samples.get(c, ()))) for c, trial in trials.items()]

    @_do.register
    def _floor(self, job: FloorJob) -> Floor:
        op, shape = self._ops[job.op], job.shape
        nbytes = op.bytes_read(op.inputs(shape, Inputs(self._device if op.cold_share else "meta")))
        if nbytes and nbytes not in self._floors_us:
            calls = self._timer.cold_calls({"words": floor.words_like(nbytes, self._device)}, ["words"], nbytes)
            self._timer.drop_copies()
            self._await_triton()
            times = []
            for read in floor.readers(self._device):
                read(*calls[0])
                batch = self._batch(read, calls, EFFORT.final_sample_us)
                replay = self._timer.record(read, batch)
                times.append(statistics.median(self._timer.sample_us(replay, len(batch)) for _ in range(9)))
            self._floors_us[nbytes] = round(min(times), 4)
        return Floor(nbytes, self._floors_us.get(nbytes))

    def _check_replays(self, run: Callable[..., None], blank: Trial, cases: Sequence[Case], slack: float) -> Trial:
        # As an engine does: a warm-up call, then a capture on the same tensors.
        arguments = cases[0].arguments()
        run(*arguments.values())
        trial = _passed(blank, cases[0], cases[0].judge(arguments, slack))
        cases[0].load_into(arguments)  # Recording replays once.
        replay = self._timer.record(run, [tuple(arguments.values())])
        for case in reversed(cases):
            case.load_into(arguments)
            replay()
            _passed(blank, case, case.judge(arguments, slack), "when run again on changed inputs, ")
        return trial

    def _batch(self, run: Callable[..., object], calls: list[Positional], sample_us: float) -> list[Positional]:
        once_us = self._timer.once_us(run, calls[-1])
        return calls[: max(1, min(MAX_CALLS, round(sample_us / max(once_us, 0.1))))]

    @contextlib.contextmanager
    def _blaming(self, op: Op, candidate: Candidate, shape: Values) -> Iterator[tuple[Callable[..., None], Trial]]:
        """Whatever goes wrong inside is the candidate's doing: it raises `_Failed`, or `DeviceSpoiled` on a GPU."""
        source = op.spec.variants[candidate.variant].source
        blank = Trial(
            candidate, source, shape["tokens"], "ok", timing=self._timer.mode, cache_policy=self._timer.cache_policy
        )
        if op.spec.variants[candidate.variant].compiles:
            self._await_triton()
        self._timer.synchronize()
        self._note(candidate)
        try:
            yield functools.partial(op.runs[candidate.variant], candidate.config), blank
            self._timer.synchronize()
        except _Failed:
            raise
        except Exception as error:  # noqa: BLE001 - a bad candidate is data.
            if type(error).__name__ == "OutOfResources":  # Triton refused before launching anything.
                raise _Failed(replace(blank, status="too_large", detail=summarise(error))) from None
            is_listed = op.spec.variants[candidate.variant].listed
            if isinstance(error, UnsuitedError) or (is_listed and isinstance(error, NotImplementedError)):
                raise _Failed(replace(blank, status="refused", detail=summarise(error))) from None
            if self._device == "cpu":
                raise _Failed(replace(blank, status="error", detail=summarise(error))) from None
            # HIP keeps an error until it is read, and a failed capture leaves its stream invalid. Either would
            # be blamed on the next candidate, so after any error on a GPU the process is replaced.
            raise DeviceSpoiled(self._diagnose(error), summarise(error)) from None

    def _diagnose(self, error: Exception) -> Status:
        try:
            self._timer.synchronize()
        except RuntimeError:
            return "error" if "captur" in str(error) else "fault"
        return "error"


def _timed(op: Op, candidate: Candidate) -> Callable[..., None]:
    """Timing repeats calls on the same tensors. A `run` that must put them back in between has a `repeatable` form."""
    run = op.runs[candidate.variant]
    return functools.partial(getattr(run, "repeatable", run), candidate.config)


def _passed(trial: Trial, case: Case, verdict: CheckResult, context: str = "") -> Trial:
    trial = replace(trial, errors=verdict.errors | {"seed": case.seed})
    if verdict.problem:
        raise _Failed(replace(trial, status="incorrect", detail=context + verdict.problem))
    return trial


def _rounded(samples_us: Sequence[float]) -> tuple[float, ...]:
    return tuple(max(round(sample, 4), 1e-4) for sample in samples_us)
