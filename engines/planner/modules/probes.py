"""What shapes do not tell: a block's activation and its routing, found by running its code on a few numbers."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from kernelpick.kernels.shared.activation import activate

UNKNOWN = "its own formula"
_HUGE = 1e4
_MAX_VALUES = 2**26


class _ReachedError(Exception):
    """Ends a forward pass at a module, with that module's arguments."""


class _StandIn(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward, self.weight = function, torch.zeros(1)


def _stop(*arguments: Any, **keywords: Any) -> None:
    raise _ReachedError(*arguments, *keywords.values())


def _run(module: Any, x: Tensor, children: dict[str, Any]) -> tuple[Any, ...]:
    """What reaches `_stop` when a copy of the module runs with other children. Its own vectors are all zeros."""
    twin = copy.copy(module)
    twin._modules = {**module._modules, **children}
    for group in ("_parameters", "_buffers"):
        own = getattr(module, group).items()
        setattr(twin, group, {name: _zeros(t) for name, t in own if t is not None and t.ndim < 2})
    try:
        twin.forward(x)
    except _ReachedError as reached:
        return reached.args
    return ()


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    """A block that cannot run apart from its model is of an unknown kind, and the plan says so."""
    with contextlib.suppress(Exception), torch.no_grad():
        yield


def mlp_activation(module: Any, inputs: Sequence[str], output: str) -> str:
    """For a gated MLP. `inputs` name its gate and up projections, or the one that makes both."""

    def formula(gate: Tensor, up: Tensor) -> Tensor:
        results = [gate, up] if len(inputs) == 2 else [torch.cat([gate, up], -1)]
        children = {name: _StandIn(lambda _, y=y: y[None]) for name, y in zip(inputs, results, strict=True)}
        return _run(module, gate[None], children | {output: _StandIn(_stop)})[0][0]  # type: ignore[no-any-return]

    return _gated(formula)


def experts_activation(experts: Any, is_gated: bool) -> str:
    if not is_gated:
        with _trying():
            x = torch.linspace(-3, 30, 12)
            if torch.allclose(experts.act_fn(x), x.relu().square()):
                return "relu2"
        return UNKNOWN

    def formula(gate: Tensor, up: Tensor) -> Tensor:
        if not hasattr(experts, "_apply_gate"):
            return experts.act_fn(gate) * up  # type: ignore[no-any-return]
        both = torch.cat([gate, up], -1) if experts.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
        return experts._apply_gate(both)  # type: ignore[no-any-return]

    return _gated(formula)


def _gated(formula: Callable[[Tensor, Tensor], Tensor]) -> str:
    gate = torch.tensor([[1, 1, -2, 0.3, 3, 40, _HUGE, 5]], dtype=torch.float64)
    up = torch.tensor([[1, _HUGE, 0.5, -3, -_HUGE, 2, 1, 60]], dtype=torch.float64)
    with _trying():
        got = formula(gate.clone(), up.clone()).double()
        # The first two differ only in how far the limit lets `up` go.
        limit = float(got[0, 1] / got[0, 0])
        candidates = {
            "silu": activate("silu", gate, up, math.inf),
            "situ": activate("situ", gate, up, math.inf),
            "gelu": nn.functional.gelu(gate) * up,
            "gelu_tanh": nn.functional.gelu(gate, approximate="tanh") * up,
            "clamped_silu": nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit),
            "step3": activate("step3", gate, up, limit),
            "gpt_oss": activate("gpt_oss", gate, up, 2 * limit - 1),
        }
        return next(name for name, wanted in candidates.items() if torch.allclose(got, wanted, rtol=1e-5, atol=0))
    return UNKNOWN


def routing(mixture: Any, router: str, experts: int, hidden: int) -> tuple[int, str, bool] | None:
    """How many experts a token takes, how they are scored, and whether their weights have a fixed sum."""
    with _trying():
        gate = _materialized(getattr(mixture, router))
        [weight] = (parameter for parameter in gate.parameters() if parameter.shape == (experts, hidden))
        # Two tokens, whose logits are the first two columns.
        logits = torch.stack([torch.linspace(-2, 1, experts), torch.linspace(3, -3, experts)])
        weight[:, :2] = logits.T
        children = {name: _StandIn(lambda x: x) for name in mixture._modules}
        _, *given = _run(mixture, torch.eye(2, hidden)[None], children | {router: gate, "experts": _StandIn(_stop)})
        ids, weights = (t.reshape(2, -1) for t in sorted(given[:2], key=torch.is_floating_point))
        chosen, top_k, sums = logits.gather(1, ids.long()), ids.shape[1], weights.float().sum(1, keepdim=True)
        is_normalized = bool(torch.allclose(sums[0], sums[1]))
        for name, scores in (("sigmoid", logits.sigmoid()), ("softmax", logits.softmax(1))):
            if is_normalized:
                picked = chosen.sigmoid() if name == "sigmoid" else chosen.exp()
                ratios = weights * picked.sum(1, keepdim=True) / picked
            else:
                ratios = weights / scores.gather(1, ids.long())
            # With one expert and a fixed sum, every way of scoring gives the same.
            if ratios.min() > 0 and torch.allclose(ratios, ratios[0, 0], rtol=1e-4):
                return top_k, name, is_normalized
        return top_k, UNKNOWN, is_normalized
    return None


def _materialized(module: Any) -> Any:
    """A copy on the CPU, all zeros."""
    twin = copy.copy(module)
    twin._modules = {name: child and _materialized(child) for name, child in module._modules.items()}
    for group in ("_parameters", "_buffers"):
        own = getattr(module, group).items()
        setattr(twin, group, {name: t if t is None else _zeros(t) for name, t in own})
    return twin


def _zeros(like: Tensor) -> Tensor:
    if like.numel() > _MAX_VALUES:
        raise MemoryError
    return torch.zeros(like.shape, dtype=like.dtype)
