"""What the layers' ops share: the variant that is vLLM's own kernel, and the fields that say which vLLM that is."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kernelpick.core.errors import KernelpickError
from kernelpick.core.spec.fields import Field
from kernelpick.core.spec.op import Default
from kernelpick.core.values import spell
from kernelpick.engines.vllm.releases import RELEASES, setting
from kernelpick.kernels.authoring.inputs import Inputs
from kernelpick.kernels.authoring.op import Op, Shape, Variant

INCUMBENT = "vllm"
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Returning:
    """A variant from a function that gives a new tensor. Only a check copies that to `out`: the engine does not."""

    function: Callable[..., Tensor]

    def __call__(self, config: Config, *arguments: Any) -> None:
        arguments[-1].copy_(self.function(*arguments[:-1]))

    def repeatable(self, config: Config, *arguments: Any) -> None:
        self.function(*arguments[:-1])


def against_vllm(op: Op, name: str, summary: str, ours: Sequence[Variant], theirs: Callable[..., None]) -> Op:
    """`op` under another name, with vLLM's kernel as its only default."""
    return replace(
        op,
        name=name,
        summary=summary,
        fields=[*op.fields, Field("release", choices=list(RELEASES)), Field("aiter", default=False)],
        variants=[*ours, Variant(INCUMBENT, theirs, needs="vllm")],
        defaults=[Default(INCUMBENT, {})],
        incumbent=INCUMBENT,
        inputs=_Checked(op.inputs),
        examples=(),
    )


@dataclass(frozen=True)
class _Checked:
    """Refuses to tune a family that is another vLLM's, whose kernel is not here to be beaten."""

    inputs: Callable[[Shape, Inputs], dict[str, Any]]

    def __call__(self, shape: Shape, new: Inputs) -> dict[str, Any]:
        if new.generator is not None and not setting().items() <= shape.items():
            raise KernelpickError(
                f"the vLLM here has {spell(setting())}; tune where the engine runs, with its variables"
            )
        return self.inputs(shape, new)
