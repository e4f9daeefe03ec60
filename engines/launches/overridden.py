"""The launch of a kernel that has winners. Each decision is kept, under the few arguments that it depends on."""

from __future__ import annotations

import copy
import functools
import logging
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelpick.core.errors import KernelpickError
from kernelpick.core.spec.checks import STOCK
from kernelpick.core.spec.fields import family_of
from kernelpick.core.values import Candidate, Values
from kernelpick.engines.decorator.definition import Args, Grid, Kwargs, check_grid, grid_of, will_not_launch
from kernelpick.engines.launches.declared import SIGNATURE, Declared
from kernelpick.engines.launches.kernel import OPTIONS, tiles_name
from kernelpick.engines.launches.keys import Key, key_for
from kernelpick.kernels.authoring.launch import current_device, triton
from kernelpick.kernels.runtime import dispatch, hardware

_MANY_KEYWORDS = 8


class _Decision(NamedTuple):
    """Without a `candidate` the stock launch runs. `by_name` has the grid too, or is empty to pass a call on as it is.

    An autotuned kernel's has a `config` in place of changes. With `in_order`, the keywords that are parameters go on
    by place, and the rest are `options`. Python takes longer to match dozens of keywords than an override does.
    """

    by_name: Kwargs
    candidate: Candidate | None = None
    by_place: Sequence[tuple[int, Any]] = ()
    config: Any = None
    in_order: Callable[[Kwargs], Args] | None = None
    options: Mapping[str, Any] = {}


class OverriddenKernel:
    """`served` has each size at which it has chosen a winner."""

    def __init__(self, declared: Declared, log: logging.Logger) -> None:
        self._declared, self._kernel, self._log = declared, declared.kernel, log
        self._keys: dict[Args, Key] = {}
        self._decisions: dict[Args, _Decision] = {}
        self._epoch: object = None
        self._failed: set[tuple[Values, Candidate]] = set()
        self._has_warned = False
        self.served: set[int] = set()

    @functools.cached_property
    def _device(self) -> Callable[[], int]:
        return current_device if torch.cuda.is_available() and not triton.knobs.runtime.interpret else lambda: -1

    def launch(self, run: Callable[..., Any], layer: Any, given: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`run` is Triton's own, and `given` the grid."""
        if self._epoch is not dispatch.current().decisions:
            self._decisions, self._epoch = {}, dispatch.current().decisions
        try:
            try:
                decision = self._decisions[self._keys[len(args), len(kwargs)](given, args, kwargs)]
            except (KeyError, AttributeError, TypeError):
                if (key := self._key(given, args, kwargs)) not in self._decisions:
                    self._decisions[key] = self._put_in_order(self._decide(given, args, kwargs), len(args), kwargs)
                decision = self._decisions[key]
        except Exception as error:  # noqa: BLE001 - if it is the launch that is wrong, Triton says so.
            self._warn(f"{type(error).__name__}: {error}")
            return run(layer, *args, grid=given, warmup=False, **kwargs)
        by_name, candidate, by_place, config, in_order, options = decision
        try:
            if config and (tuner := self._kernel.tuner):
                layer.best_config = config  # A caller may size or sum its partial results by it.
                checked = functools.partial(_checked, given) if callable(given) else given
                return tuner.launch(config, args, kwargs | {"grid": checked, "warmup": False})
            changed = _with(args, by_place) if by_place else args
            if in_order:
                return run(layer, *changed, *in_order(kwargs | by_name), **options)
            if by_name:
                return run(layer, *changed, **kwargs | by_name)
        except Exception as error:
            if not (candidate and will_not_launch(error)):
                raise
            self._warn(f"{candidate} will not launch here ({type(error).__name__})")
            if not isinstance(error, KernelpickError):  # Triton would compile it again at each size.
                self._failed.add((family_of(self._shape(given, args, kwargs)), candidate))
            self._decisions[self._key(given, args, kwargs)] = _Decision({})
        return run(layer, *args, grid=given, warmup=False, **kwargs)

    def _key(self, grid: Any, args: Args, kwargs: Kwargs) -> Args:
        """The slow way, which tells apart calls that have other names or kinds of value."""
        form = *kwargs, *map(type, (*args, *kwargs.values()))
        if form not in self._keys:
            self._keys[form] = key_for(self._declared, self._device, args, kwargs)
        take = self._keys[len(args), len(kwargs)] = self._keys[form]
        return take(grid, args, kwargs)

    def _shape(self, grid: Any, args: Args, kwargs: Kwargs) -> Values:
        named = self._kernel.named(args, kwargs)
        return self._declared.shape(named, self._kernel.grid(grid, dict(named)))

    def _decide(self, grid: Any, args: Args, kwargs: Kwargs) -> _Decision:
        if len(self._decisions) >= dispatch.MAX_CACHED:
            self._epoch = None
        grid = self._kernel.grid(grid, self._kernel.named(args, kwargs)) if callable(grid) else tuple(grid)
        stock = _Decision({} if self._kernel.tuner else {"grid": grid, "warmup": False})
        embedding, target = dispatch.current().embedding(), hardware.target_of(self._device())
        snapshot, shape = embedding.snapshot, self._shape(grid, args, kwargs)
        spec = snapshot.ops.get(self._kernel.op)
        # An update may have dropped the op, or described it under another source or declaration.
        if spec is None or not spec.is_current(STOCK, self._declared.source):
            return stock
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
        return stock

    def _changing(self, candidate: Candidate, grid: Any, args: Args, kwargs: Kwargs) -> _Decision:
        kernel = self._kernel
        if kernel.tuner:
            tiles, allowed = kernel.tiles_in(candidate.config), kernel.tuner.allowed(args, kwargs)
            if tiles not in map(tiles_name, allowed):
                raise KernelpickError("its autotuner does not offer those tiles")
            return _Decision({}, candidate, config=kernel.config(tiles, candidate.config))
        named = kernel.named(args, kwargs)
        changes, grid = self._declared.changes(candidate, named, kernel.grid(grid, dict(named)))
        by_place = [
            (at, changes.pop(name)) for at, name in enumerate(kernel.parameters[: len(args)]) if name in changes
        ]
        return _Decision(changes | {"grid": grid, "warmup": False}, candidate, by_place)

    def _put_in_order(self, decision: _Decision, placed: int, kwargs: Kwargs) -> _Decision:
        """Not where a hook would see the difference, or the compiler, which looks for its options among keywords."""
        kernel, rest = self._kernel, self._kernel.parameters[placed:]
        if kernel.tuner or len(kwargs) < _MANY_KEYWORDS or len(rest) < 2 or not kernel.takes_all_by_place:
            return decision
        defaults = {name: kernel.defaults[name] for name in rest if name in kernel.defaults and name not in kwargs}
        by_name = defaults | decision.by_name
        given = kwargs | by_name
        if set(rest) - given.keys() or kernel.layer.pre_run_hooks or not self._compile_options.isdisjoint(rest):
            return decision
        options = {name: value for name, value in given.items() if name not in rest}
        return decision._replace(by_name=by_name, in_order=operator.itemgetter(*rest), options=options)

    @functools.cached_property
    def _compile_options(self) -> set[str]:
        if triton.knobs.runtime.interpret:
            return set(OPTIONS)
        backend = triton.compiler.make_backend(triton.runtime.driver.active.get_current_target())
        return set(vars(backend.parse_options({})))

    def warm_up(self, run: Callable[..., Any], layer: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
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


def _checked(grid: Callable[[Kwargs], Any], named: Kwargs) -> Grid:
    return check_grid(grid_of(None, grid(named), named))


def _with(args: Args, changes: Sequence[tuple[int, Any]]) -> Args:
    changed = list(args)
    for place, value in changes:
        changed[place] = value
    return tuple(changed)


def twin_of(layer: Any) -> Any:
    """A copy. Triton's table of devices is bound to one kernel, and readies that one alone to compile."""
    other = copy.copy(layer)
    if hasattr(other, "device_caches"):  # The interpreter has none.
        other.device_caches = defaultdict(other.create_binder)
    return other


def attach(layer: Any, override: OverriddenKernel) -> Any:
    """Gives this one kernel a class of its own. Its `[grid]` passes the arguments on no more often than Triton's."""
    base = getattr(type(layer), "stock_class", type(layer))

    def subscript(self: Any, grid: Any) -> Callable[..., Any]:
        return functools.partial(override.launch, base.run, self, grid)

    def run(self: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        return (override.warm_up if warmup else override.launch)(base.run, self, grid, *args, **kwargs)

    members = {"__getitem__": subscript, "run": run, "stock_class": base, "__module__": base.__module__}
    layer.__class__ = type(base.__name__, (base,), members)
    return layer
