"""One GPU's share of a model: what the planning of each kind of layer works with."""

from __future__ import annotations

from dataclasses import dataclass

from kernelpick.core.errors import InputError
from kernelpick.core.values import Value
from kernelpick.engines.planner.config import Config
from kernelpick.engines.planner.draft import Draft, ModelCall
from kernelpick.engines.planner.options import DECODE_TOKENS, TOKENS, Options
from kernelpick.engines.planner.quantization import Quantization


@dataclass(frozen=True)
class Rank:
    """`calls`, here and wherever layers are planned, is how many layers of one forward pass make a call."""

    config: Config
    quantization: Quantization
    options: Options
    draft: Draft
    hidden: int
    dtype: str

    def add(self, part: str, op: str, calls: int, per_request: bool = False, **shape: Value) -> None:
        """A call that is `per_request` sees one row of each request, and so no prefill chunk."""
        self.draft.add(ModelCall(part, op, shape), self.options.sizes(DECODE_TOKENS if per_request else TOKENS), calls)

    def shard(self, size: int, what: str) -> int:
        if size % self.options.tp:
            valid = ", ".join(str(tp) for tp in range(1, 65) if size % tp == 0)
            raise InputError(f"--tp {self.options.tp} does not divide the {size} {what}. It would with: {valid}")
        return size // self.options.tp

    def linear(self, part: str, calls: int, n: int, k: int, *modules: str, bias: bool = False) -> None:
        """`modules` are the paths that checkpoints give it in a layer. With none, it is never quantised."""
        methods = self.quantization.by_layer(*modules) if modules and not self.options.dequantized else [None]
        if all(methods) and self.options.engine != "vllm":
            self.draft.skip(part, f"the weights are {methods[0]}, and gemm takes bf16 or fp16. See --dequantized")
        else:
            self.add(part, "gemm", calls, n=n, k=k, dtype=self.dtype, bias=bias)

    def output(self, part: str, calls: int, k: int, *modules: str, bias: bool = False) -> None:
        """A projection back to the hidden size. The ranks' results are summed, so only the first adds the bias."""
        self.linear(part, calls, self.hidden, k, *modules, bias=bias)
        if bias and self.options.tp > 1:
            self.linear(f"{part} on the other ranks", calls, self.hidden, k, *modules)
