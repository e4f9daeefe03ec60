"""The launch of a kernel that has winners. Each decision is kept, under the few arguments that it depends on."""

from __future__ import annotations

import functools
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelpick.core.errors import KernelpickError
from kernelpick.core.spec.checks import STOCK
from kernelpick.core.spec.fields import family_of
from kernelpick.core.values import Candidate, Values
from kernelpick.engines.decorator.definition import Args, Grid, Kwargs, check_grid, will_not_launch
from kernelpick.engines.launches.arguments import trait
from kernelpick.engines.launches.declared import SIGNATURE, Declared
from kernelpick.engines.launches.kernel import tiles_name
from kernelpick.kernels.authoring.launch import current_device, triton
from kernelpick.kernels.runtime import dispatch, hardware


class _Decision(NamedTuple):
    """Without a `candidate` the stock launch runs. An autotuned kernel's has a `config`, and no other change."""

    candidate: Candidate | None = None
    by_name: Kwargs = {}  # noqa: RUF012 - never altered.
    by_place: Sequence[tuple[int, Any]] = ()
    grid: Grid = ()
    config: Any = None


_STOCK = _Decision()


class _Form(NamedTuple):
    """For calls with as many arguments by place and the same ones by name: how to take a key from their values."""

    key: Callable[[Args], Args]
    decisions: dict[Args, _Decision]


def _taking(places: Sequence[int]) -> Callable[[Args], Args]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Override:
    """`served` has each size at which it has chosen a winner."""

    def __init__(self, declared: Declared, log: logging.Logger) -> None:
        self._declared, self._kernel, self._log = declared, declared.kernel, log
        self._forms: dict[Args, _Form] = {}
        self._epoch: object = None
        self._made = 0
        self._failed: set[tuple[Values, Candidate]] = set()
        self._has_warned = False
        self.served: set[int] = set()

    @functools.cached_property
    def _device(self) -> Callable[[], int]:
        return current_device if torch.cuda.is_available() and not triton.knobs.runtime.interpret else lambda: -1

    def launch(self, run: Callable[..., Any], layer: Any, grid: Any, args: Args, kwargs: Kwargs) -> Any:
        """`run` is Triton's own."""
        if self._epoch is not dispatch.current().decisions:
            self._forms, self._epoch, self._made = {}, dispatch.current().decisions, 0
        kernel, values, given = self._kernel, (*args, *kwargs.values()), grid
        try:
            if callable(grid):
                grid = kernel.grid(grid, kernel.named(args, kwargs))
            form = self._forms.get(names := (len(args), *kwargs)) or self._form(names, values)
            key = (tuple(grid), self._device(), form.key(values))
            decision = form.decisions.get(key) or form.decisions.setdefault(key, self._decide(grid, args, kwargs))
        except Exception as error:  # noqa: BLE001 - if it is the launch that is wrong, Triton says so.
            self._warn(f"{type(error).__name__}: {error}")
            return run(layer, *args, grid=given, warmup=False, **kwargs)
        if decision.candidate:
            try:
                if decision.config:
                    grid = check_grid(kernel.grid(given, kernel.named(args, kwargs), decision.config))
                    return kernel.tuner.launch(decision.config, args, kwargs | {"grid": grid, "warmup": False})  # type: ignore[union-attr]
                changed = _with(args, decision.by_place) if decision.by_place else args
                return run(layer, *changed, grid=decision.grid, warmup=False, **(kwargs | decision.by_name))
            except Exception as error:
                if not will_not_launch(error):
                    raise
                self._warn(f"{decision.candidate} will not launch here ({type(error).__name__})")
                if not isinstance(error, KernelpickError):  # Triton would compile it again at each size.
                    self._failed.add((family_of(self._shape(grid, args, kwargs)), decision.candidate))
                form.decisions[key] = _STOCK
        return run(layer, *args, grid=given if kernel.tuner else grid, warmup=False, **kwargs)

    def _form(self, form: Args, values: Args) -> _Form:
        declared, names = self._declared, [*self._kernel.parameters[: form[0]], *form[1:]]
        read = {name for name, dimension in declared.origins.values() if dimension is None}
        fixed = [at for at, name in enumerate(names) if declared.counts(name) or name in read]
        rest = [at for at, value in enumerate(values) if at not in fixed and not isinstance(value, int)]
        plain = [at for at in rest if values[at] is None or isinstance(values[at], torch.Tensor | float)]
        sized = sorted({names.index(name) for name, dimension in declared.origins.values() if dimension is not None})
        constants, tensors, shaped = _taking(fixed), _taking(plain), _taking(sized)
        others = _taking([at for at in rest if at not in plain])

        def key(values: Args) -> Args:
            return constants(values), *[getattr(value, "dtype", None) for value in tensors(values)]

        def longer_key(values: Args) -> Args:
            return key(values), *map(trait, others(values)), *[value.shape for value in shaped(values)]

        return self._forms.setdefault(form, _Form(longer_key if sized or rest != plain else key, {}))

    def _shape(self, grid: Any, args: Args, kwargs: Kwargs) -> Values:
        named = self._kernel.named(args, kwargs)
        return self._declared.shape(named, self._kernel.grid(grid, dict(named)))

    def _decide(self, grid: Any, args: Args, kwargs: Kwargs) -> _Decision:
        self._made += 1
        if self._made >= dispatch.MAX_CACHED:
            self._epoch = None
        embedding, target = dispatch.current().embedding(), hardware.target_of(self._device())
        snapshot, shape = embedding.snapshot, self._shape(grid, args, kwargs)
        spec = snapshot.ops.get(self._kernel.op)
        # An update may have dropped the op, or described it under another source or declaration.
        if spec is None or not spec.is_current(STOCK, self._declared.source):
            return _STOCK
        # It is not counted: a miss can be tuned only from a recording.
        _, choice = embedding.ask(snapshot, spec, target, hardware.toolchain_for(target), spec.shape(shape))
        candidate = Candidate(choice.variant, Values(choice.config))
        if choice.variant != STOCK and (family_of(shape), candidate) not in self._failed:
            try:
                decision = self._changing(candidate, grid, args, kwargs)
            except KernelpickError as error:
                self._warn(f"{candidate} does not suit a launch: {error}")
            else:
                self.served.add(shape["tokens"])
                return decision
        return _STOCK

    def _changing(self, candidate: Candidate, grid: Any, args: Args, kwargs: Kwargs) -> _Decision:
        kernel = self._kernel
        if kernel.tuner:
            tiles, allowed = kernel.tiles_in(candidate.config), kernel.tuner.allowed(args, kwargs)
            if tiles not in map(tiles_name, allowed):
                raise KernelpickError("its autotuner does not offer those tiles")
            return _Decision(candidate, config=kernel.config(tiles, candidate.config))
        named = kernel.named(args, kwargs)
        changes, grid = self._declared.changes(candidate, named, kernel.grid(grid, dict(named)))
        by_place = [
            (at, changes.pop(name)) for at, name in enumerate(kernel.parameters[: len(args)]) if name in changes
        ]
        return _Decision(candidate, changes, by_place, grid)

    def warm_up(self, run: Callable[..., Any], layer: Any, grid: Any, args: Args, kwargs: Kwargs) -> Any:
        """Compiles the family's winners too, whatever their sizes, since a warm-up's tensors may be placeholders."""
        result = run(layer, *args, grid=grid, warmup=True, **kwargs)
        try:
            snapshot, grid = dispatch.current().embedding().snapshot, grid or (1,)
            family, target = family_of(self._shape(grid, args, kwargs)), hardware.target_of(self._device())
            own = [p for p in snapshot.promotions if (p.subject.op, p.subject.target) == (self._kernel.op, target)]
            own = [p for p in own if p.subject.family.get(SIGNATURE) == family[SIGNATURE]]
            # An autotuner's own warm-up does not come here.
            for candidate in {w.candidate for p in own for w in p.winners if w.candidate.variant != STOCK}:
                named = self._kernel.named(args, kwargs)
                changes = self._declared.constants(candidate, named, self._kernel.grid(grid, dict(named)))
                run(layer, grid=grid, warmup=True, **named | changes)
        except Exception as error:  # noqa: BLE001 - the first launch compiles it then.
            self._log.debug("kernelpick: %s: its winners were not compiled ahead: %s", self._kernel.dotted, error)
        return result

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._log.warning("kernelpick: %s: %s. The stock launch runs in its place", self._kernel.dotted, message)


def _with(args: Args, changes: Sequence[tuple[int, Any]]) -> Args:
    changed = list(args)
    for place, value in changes:
        changed[place] = value
    return tuple(changed)


def attach(layer: Any, override: Override) -> Any:
    """Gives this one kernel a class of its own. Its `[grid]` passes the arguments on no more often than Triton's."""
    base = getattr(type(layer), "stock_class", type(layer))

    def subscript(self: Any, grid: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: override.launch(base.run, self, grid, args, kwargs)

    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        return (override.warm_up if warmup else override.launch)(base.run, self, grid, args, kwargs)

    members = {"__getitem__": subscript, "run": run, "stock_class": base, "__module__": base.__module__}
    layer.__class__ = type(base.__name__, (base,), members)
    return layer
