"""Asking the resolver behind `kernels.*` which config a decorated kernel should launch."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernelpick.core.lookup.choice import Choice
from kernelpick.core.spec.checks import AGAINST_DEFAULT, check_of
from kernelpick.core.spec.fields import family_of
from kernelpick.core.spec.op import CONTRACT_MARK, OpSpec, Param
from kernelpick.core.usage.counts import is_hit
from kernelpick.core.values import Values, spell
from kernelpick.engines.decorator.definition import Args, Definition, Kwargs, will_not_launch
from kernelpick.engines.decorator.shapes import fields_of
from kernelpick.kernels.runtime import dispatch, hardware
from kernelpick.resolver.tally import Counter, Question

_log = logging.getLogger("kernelpick")


class Decision(NamedTuple):
    config: Any
    options: Kwargs
    choice: Choice
    counter: Counter


class Chooser:
    """One kernel's decisions under one snapshot. It is out of date once the dispatcher's decisions are not `epoch`."""

    def __init__(self, definition: Definition, warned: set[str]) -> None:
        self._definition, self._warned = definition, warned
        self._dispatcher = dispatch.current()
        self._embedding = self._dispatcher.embedding()
        # Taken before the snapshot, so that an old answer is never kept after an update.
        self.epoch: object = self._dispatcher.decisions
        self._snapshot = self._embedding.snapshot
        self.decisions: dict[tuple[Any, ...], Decision] = {}
        self._specs: dict[Values, OpSpec] = {}
        # Triton does not remember a failed compilation, and would repeat it at each new size.
        self._failed: set[tuple[int, Values, Values]] = set()
        self._made = 0

    def _spec(self, shape: Values) -> OpSpec:
        """The kernel as it is in this process. Only a launch shows what kinds of value its key has."""
        if (spec := self._specs.get(family := family_of(shape))) is None:
            name = self._definition.name
            known = self._snapshot.ops.get(name)
            check = check_of(known) if known else AGAINST_DEFAULT
            # An engine has only the kernel, so the contract is taken to be the one that it was last tuned under.
            described = known.variants[check].source if known and check in known.variants else ""
            variants, default = self._definition.variants(check, "True", described.partition(CONTRACT_MARK)[2])
            # Winners that have left the list stay on offer, or the lookup would stretch others over their sizes.
            won = [w.candidate.config for p in self._snapshot.promotions_of(name, family) for w in p.winners]
            params = {
                param: Param(list(dict.fromkeys([*own.values, *(config[param] for config in won if param in config)])))
                for param, own in variants[check].params.items()
            }
            if lapsed := [config for config in won if config and config.keys() != params.keys()]:
                self._warn_gone(lapsed[0])
            variants[check] = replace(variants[check], params=params)
            spec = self._specs[family] = OpSpec(name, "", fields_of([shape]), variants, [default])
        return spec

    def _ask(self, device: int, shape: Values) -> tuple[Question, Choice]:
        target = hardware.target_of(device)
        return self._embedding.ask(self._snapshot, self._spec(shape), target, hardware.toolchain_for(target), shape)

    def first_call(self, device: int, args: Args, kwargs: Kwargs) -> tuple[Decision, Any]:
        """Launches the choice, or failing that the first config that will. Also gives what Triton gave."""
        self._made += 1
        if self._made >= dispatch.MAX_CACHED:
            self._dispatcher.start_afresh()
        definition, space = self._definition, self._definition.space
        shape = definition.shape(args, kwargs)
        question, choice = self._ask(device, shape)
        self._dispatcher.announce(device)
        family, allowed = family_of(shape), definition.allowed(args, kwargs)
        chosen = definition.pick(choice.config, allowed)

        def failed(config: Any, error: Exception) -> None:
            if will_not_launch(error):  # Else it is this size's grid.
                self._failed.add((device, family, space.values_of(config)))
            self._warn("launch", f"{spell(space.values_of(config))} will not launch here ({type(error).__name__})")

        order: Sequence[Any] = [chosen, *(config for config in allowed if config is not chosen)]
        if self._failed:
            order = sorted(order, key=lambda config: (device, family, space.values_of(config)) in self._failed)
        config, result = definition.launch_any(order, args, kwargs, failed)
        if choice.config and choice.config not in space.configs:
            self._warn_gone(choice.config)
            choice = self._given_way(choice, config, "is no longer among the configs")
        elif config is not chosen:
            choice = self._given_way(choice, config, "will not launch")
        counter = self._embedding.counter(question, is_hit(choice))
        counter.n += 1
        # Not counted as a miss, since tuning this size would meet the same pruning.
        if choice.config and choice.config != space.values_of(config):
            choice = self._given_way(choice, config, "is pruned for this call")
        return Decision(config, config.all_kwargs(), choice, counter), result

    def _given_way(self, choice: Choice, config: Any, cause: str) -> Choice:
        return replace(
            choice, config=self._definition.space.values_of(config), match="default", evidence="none", stale=False,
            latency_us=None, reason=f"the choice {spell(choice.config)} {cause}",
        )  # fmt: skip

    def _warn_gone(self, config: Mapping[str, Any]) -> None:
        self._warn("gone", f"the winner {spell(config)} is no longer among its configs")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            _log.warning("kernelpick: %s: %s. Another config runs in its place", self._definition.name, message)

    def warm_up(self, device: int, args: Args, kwargs: Kwargs) -> list[Any]:
        """Compiles the default and each winner of the launch's family, at whatever size it wins."""
        definition = self._definition
        shape, allowed = definition.shape(args, kwargs), definition.allowed(args, kwargs)
        promotions = self._snapshot.promotions_of(definition.name, family_of(shape))
        sizes = sorted({winner.low for promotion in promotions for winner in promotion.winners})
        choices = (self._ask(device, Values(shape, tokens=tokens))[1] for tokens in sizes)
        configs = [allowed[0], *(definition.space.configs.get(Values(choice.config), allowed[0]) for choice in choices)]
        compiled = []
        for config in {id(config): config for config in configs}.values():
            try:
                compiled.append(definition.launch(config, args, kwargs))
            except Exception as error:
                if not will_not_launch(error):
                    raise
        return compiled
