"""Another program's kernel: where it is defined, its source, and its autotuner's configs if it has any."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from triton import Config
from triton.runtime import Autotuner

from kernelpick.core.errors import LeftAloneError
from kernelpick.core.values import Values, content_hash, spell
from kernelpick.engines.decorator.definition import Args, Definition, Grid, Kwargs, grid_of, layers
from kernelpick.engines.decorator.serving import TunedKernel
from kernelpick.engines.decorator.shapes import plain
from kernelpick.engines.decorator.space import ConfigSpace
from kernelpick.kernels.authoring.source import kernel_source_of
from kernelpick.kernels.authoring.syntax import node_of, syntax_of

OPTIONS = ("num_warps", "num_stages")


def module_name(module: ModuleType) -> str:
    """A script has the name that it would be imported by."""
    if module.__name__ not in ("__main__", "__mp_main__"):
        return module.__name__
    return module.__spec__.name if module.__spec__ else Path(vars(module).get("__file__", "main")).stem


def _wrapped(value: Any) -> Iterator[Any]:
    """Decorators from the outside in. Attributes are read without running code, as a module may hold lazy proxies."""
    for _ in range(16):
        yield value
        inner = (inspect.getattr_static(value, name, None) for name in ("fn", "kernel", "__func__"))
        if inspect.isfunction(value) or (value := next((each for each in inner if each is not None), None)) is None:
            return


def _held(module: ModuleType, attribute: str) -> Any:
    return functools.reduce(lambda owner, name: inspect.getattr_static(owner, name, None), attribute.split("."), module)


def _launched(held: Any) -> Any:
    """The layer at which launches are recorded and overridden: the autotuner, else that beneath all heuristics."""
    found = list(_wrapped(held))
    if any(isinstance(layer, TunedKernel) for layer in found):
        raise LeftAloneError("it has kernelpick's own decorator, and is tuned through `tunable`")
    launchable = [layer for layer in found if hasattr(type(layer), "run") and hasattr(layer, "arg_names")]
    return next((layer for layer in launchable if isinstance(layer, Autotuner)), launchable[-1] if launchable else None)


class TritonKernel:
    """`attribute` is its name in `module`. Launches of `layer` are what is recorded and overridden."""

    def __init__(self, module: ModuleType, attribute: str, name: str | None = None) -> None:
        self.module, self.attribute, self.held = name or module_name(module), attribute, _held(module, attribute)
        if (layer := _launched(self.held)) is None:
            raise LeftAloneError(f"{self.module} has no Triton kernel of that name here")
        self.layer, self.function = layer, list(layers(layer))[-1]
        if (node := node_of(self.function)) is None:
            raise LeftAloneError("its source is in no file")
        # Of its own code alone, so that it is the same on every platform.
        self.source = syntax_of(node, True).digest[:12]
        self.dotted = f"{self.module}.{attribute}"
        parameters = inspect.signature(self.function).parameters
        self.parameters = list(parameters)
        self.takes_all_by_place = all(p.kind == p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        self._variables = {name for name, p in parameters.items() if "constexpr" not in str(p.annotation)}
        self.defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    @classmethod
    def around(cls, layer: Any, module: ModuleType | None) -> TritonKernel:
        """The kernel that a launch of `layer` is of. `module` is its function's."""
        function = list(layers(layer))[-1]
        for attribute in (function.__qualname__, *vars(module)) if module else ():
            assert module
            held = _held(module, attribute)
            if any(each is layer for each in _wrapped(held)) and _launched(held) is layer:
                return cls(module, attribute)
        raise LeftAloneError("it has no name at the top level of its module, so a replay could not find it")

    @property
    def op(self) -> str:
        """Each version of the source is an op of its own, since its parameters may differ."""
        words = self.module.partition(".")[0][:24], self.attribute[-64:], content_hash([self.dotted, self.source])[:6]
        name = "".join(c if c.isascii() and (c.isalnum() or c == ".") else "_" for c in ".".join(words))
        return name if not name[0].isdigit() else f"_{name}"

    @functools.cached_property
    def code(self) -> str:
        """The hash of all that it reaches, on this platform."""
        inner = [rule for layer in layers(self.layer) for rule in getattr(layer, "values", {}).values()]
        hooks = [config.pre_hook for config in self.tuner.configs] if self.tuner else []
        return kernel_source_of(self.function, [*inner, *hooks])

    def is_constant(self, name: str) -> bool:
        """Whether an argument or an option is compiled in."""
        return name not in self._variables

    def named(self, args: Args, kwargs: Kwargs) -> Kwargs:
        return self.defaults | dict(zip(self.parameters, args, strict=False)) | kwargs

    def grid(self, grid: Any, named: Kwargs, config: Any = None) -> Grid:
        """An autotuned kernel's is that of `config`, by default its first."""
        if self.tuner:
            return grid_of(self.tuner.fn, grid, named | (config.all_kwargs() if config else self._first_config))
        return grid_of(self.layer, grid, named)

    @functools.cached_property
    def _first_config(self) -> Kwargs:
        return dict(self.layer.configs[0].all_kwargs())

    @functools.cached_property
    def tuner(self) -> Definition | None:
        if not isinstance(own := self.layer, Autotuner):
            return None
        pruning = {"early_config_prune": own.early_config_prune, "perf_model": own.perf_model}
        pruning["top_k"] = own.configs_top_k
        return Definition(self.dotted, own.fn, own.configs, own.keys, None, True, pruning, (), (), None, None)

    @functools.cached_property
    def own_tiles(self) -> ConfigSpace:
        """The autotuner's configs without their warps and stages, which are searched apart."""
        return ConfigSpace([tiles_of(config) for config in self.tuner.configs] if self.tuner else [tiles_of(None)])

    def own_values(self, option: str) -> Sequence[int]:
        return sorted(set(map(operator.attrgetter(option), self.tuner.configs)) - {None}) if self.tuner else []

    @functools.cached_property
    def _by_name(self) -> dict[str, Any]:
        return {tiles_name(tiles): tiles for tiles in self.own_tiles.configs.values()}

    def tiles_in(self, values: Mapping[str, Any]) -> str:
        """The name of a candidate's tiles."""
        own = self.own_tiles.configs.get(Values({name: values.get(name) for name in self.own_tiles.params}))
        return tiles_name(own) if own else "none"

    def config(self, name: str, values: Mapping[Any, Any]) -> Any:
        """Those tiles with the options among `values`, as the autotuner would have them. None if it does not."""
        if (tiles := self._by_name.get(name)) is None:
            return None
        options = {option: value for option, value in values.items() if option not in self.own_tiles.params}
        return Config(tiles.kwargs | options, None, None, None, pre_hook=tiles.pre_hook)


def tiles_of(config: Any) -> Any:
    given = config.all_kwargs() if config else {}
    kept = {name: value for name, value in given.items() if name not in OPTIONS and (name, value) != ("num_ctas", 1)}
    return Config(kept, None, None, None, pre_hook=config and config.pre_hook)


def tiles_name(config: Any) -> str:
    """How a recording names a config's tiles."""
    return spell({name: plain(value) for name, value in tiles_of(config).kwargs.items()})
