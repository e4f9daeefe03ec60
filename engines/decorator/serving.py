"""The decorator, and the launch of a kernel that has it."""

from __future__ import annotations

import functools
import inspect
import logging
import operator
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._library.triton import is_wrap_triton_enabled

from kernelpick.core.errors import InputError, show, unknown
from kernelpick.core.lookup.choice import Choice
from kernelpick.engines.decorator.choosing import Chooser, Decision
from kernelpick.engines.decorator.definition import Args, Definition, Kwargs, layers
from kernelpick.engines.decorator.shapes import TOKEN_NAMES, tensors_in
from kernelpick.kernels.authoring.launch import current_device, triton
from kernelpick.kernels.runtime import dispatch

_PRUNING = ("early_config_prune", "perf_model", "top_k")
_is_traced = torch.compiler.is_dynamo_compiling
_log = logging.getLogger("kernelpick")


class _Tuning(threading.local):
    """While the tuner calls a user's function, launches go to `intercept`."""

    intercept: Callable[[Definition, Args, Kwargs], Any] | None = None


tuning = _Tuning()


class TunedKernel:
    """Launched as any Triton kernel is. `best_config` and `choice` are those of the last launch."""

    def __init__(self, definition: Definition, key: Sequence[str]) -> None:
        self.definition = definition
        self.fn, self.base_fn, self.arg_names = definition.fn, definition.function, definition.fn.arg_names
        self.configs, self.keys = definition.configs, key
        self._last: Decision | None = None
        self._chooser: Chooser | None = None
        self._warned: set[str] = set()
        self._getters: dict[tuple[Any, ...], Callable[[Args], Any]] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`wrap_triton` accepts only Triton's classes, and in an op's eager call hands the kernel back as it is."""
        return TunedKernel if is_wrap_triton_enabled() else triton.runtime.Autotuner

    @property
    def best_config(self) -> Any:
        return self._last and self._last.config

    @property
    def choice(self) -> Choice | None:
        return self._last.choice if self._last else None

    @functools.cached_property
    def _device(self) -> Callable[[], int]:
        """Triton launches on the current device, wherever the tensors are."""
        on_gpu = not self.definition.is_interpreted and torch.cuda.is_available()
        return current_device if on_gpu else lambda: -1

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        return functools.partial(self.run, grid=grid, warmup=False)

    def warmup(self, *args: Any, grid: Any, **kwargs: Any) -> Any:
        """Compiles every config that can be served for these arguments, at any `tokens`, and launches none."""
        return self.run(*map(triton.runtime.jit.MockTensor.wrap_dtype, args), grid=grid, warmup=True, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if _is_traced():  # Or the choice for the traced size would be compiled in.
            return torch.compiler.disable(self.run)(*args, **kwargs)
        if tuning.intercept:
            return tuning.intercept(self.definition, args, kwargs)
        chooser = self._chooser
        if chooser is None or chooser.epoch is not dispatch.current().decisions:
            chooser = self._chooser = Chooser(self.definition, self._warned)
        if kwargs["warmup"]:
            return chooser.warm_up(self._device(), args, kwargs)
        values, form = (*args, *kwargs.values()), (len(args), *kwargs)
        getter = self._getters.get(form) or self._getter(form)
        key: Args = (getter, getter(values), self._device(), *[getattr(v, "dtype", type(v)) for v in values])
        # Only a launch with tensors inside other arguments pays for looking there.
        if decision := chooser.decisions.get(key) or chooser.decisions.get(key := (*key, *_inner_dtypes(values))):
            try:
                if decision.config.pre_hook:
                    result = self.definition.launch(decision.config, args, kwargs)
                else:
                    result = self.fn.run(*args, **kwargs, **decision.options)
            except Exception as error:
                # Other strides or alignments are compiled anew, and that may fail.
                if not self.definition.gives_way(error, decision.config, args, kwargs):
                    raise
            else:
                decision.counter.n += 1
                self._last = decision
                return result
        self._last, result = chooser.first_call(key[2], args, kwargs)
        if not any(isinstance(value, torch.Tensor) for value in key[1]):  # The key would keep it alive.
            chooser.decisions[key] = self._last
        return result

    def _getter(self, form: tuple[Any, ...]) -> Callable[[Args], Any]:
        """Takes the key, as a tuple, from the values of a call with this many arguments by place and these by name."""
        names = [*self.arg_names[: form[0]], *form[1:]]
        wanted = ("warmup", "warmup", self.definition.tokens, *self.definition.keys)
        return self._getters.setdefault(form, operator.itemgetter(*(names.index(n) for n in wanted if n in names)))


def _inner_dtypes(values: Args) -> list[Any]:
    return [tensor.dtype for tensor in tensors_in(value for value in values if not hasattr(value, "dtype"))]


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Callable[..., object] | None = None,
    post_hook: Callable[..., object] | None = None,
    warmup: object = None,
    rep: object = None,
    use_cuda_graph: object = False,
    do_bench: object = None,
    cache_results: object = False,
    *,
    tokens: str | None = None,
    name: str | None = None,
) -> Callable[[Any], TunedKernel]:
    """Takes the place of `@triton.autotune`. A launch looks its config up, and never benchmarks.

    Until the kernel is tuned, through `tunable`, it launches the first config that pruning leaves.

    Args:
        reset_to_zero, restore_value, pre_hook, post_hook: Apply around each launch that the tuner times.
        warmup, rep, use_cuda_graph, do_bench, cache_results: Ignored.
        tokens: The argument that changes from call to call, in `key` or not. Winners cover ranges of it.
            By default a key with a usual name for that, such as `M` or `n_elements`.
        name: The op's name. By default `triton.` and the function's.
    """

    def decorate(fn: Any) -> TunedKernel:
        function = list(layers(fn))[-1]
        if not hasattr(fn, "arg_names") or not inspect.isfunction(function):
            raise InputError(f"autotune got {show(fn)}; put it above @triton.jit")
        op = name or f"triton.{function.__name__}"
        if any(hasattr(layer, "configs") for layer in layers(fn)):
            raise InputError(f"{op} is autotuned already; give autotune the kernel inside, which is its `.fn`")
        listed = list(configs or [triton.Config({})])
        if strange := [config for config in listed if not hasattr(config, "all_kwargs")]:
            raise InputError(f"{op}: configs must be triton.Config objects, got {show(strange[0])}")
        for argument in (*(reset_to_zero or ()), *(restore_value or ()), *([tokens] if tokens else ())):
            if argument not in fn.arg_names:
                raise InputError(f"{op}: {unknown('argument', argument, fn.arg_names)}")
        for argument in key or ():
            if argument not in fn.arg_names:  # Triton 3.6 lets this pass, so there are kernels that have it.
                _log.warning("kernelpick: %s: ignoring an %s", op, unknown("key", argument, fn.arg_names))
        # A launch has no value yet for what a config or a heuristic further in supplies.
        supplied = {n for c in listed for n in c.all_kwargs()}.union(*(getattr(f, "values", ()) for f in layers(fn)))
        keys = [k for k in dict.fromkeys(key or ()) if k in fn.arg_names and k not in supplied]
        size = tokens or next((usual for usual in TOKEN_NAMES if usual in keys), None)
        pruning = {part: value for part in _PRUNING if (value := (prune_configs_by or {}).get(part)) is not None}
        top_k = pruning.get("top_k", 1)
        if not (0 < top_k <= 1 if isinstance(top_k, float) else isinstance(top_k, int) and top_k > 0):
            valid = "a count from 1, or a fraction above 0 and up to 1"
            _log.warning("kernelpick: %s: ignoring top_k=%s; it must be %s", op, show(pruning.pop("top_k")), valid)
        definition = Definition(
            op, fn, listed, [k for k in keys if k != size], size, not tokens, pruning,
            list(reset_to_zero or ()), list(restore_value or ()), pre_hook, post_hook,
        )  # fmt: skip
        return TunedKernel(definition, key)

    return decorate
