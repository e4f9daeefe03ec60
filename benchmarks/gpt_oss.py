"""An example: kernelpick's ops inside transformers' gpt-oss, with real layer sizes, few layers and random weights.

It checks the logits, and times a decode step before and after. `Experts`, `Linear` and `adapt` are all that a model
needs. It also runs on a CPU, where the ops are PyTorch and the times say nothing of a GPU.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GptOssConfig, GptOssForCausalLM

from benchmarks.goals import Goals
from kernelpick import kernels

PROMPT, STEPS = 48, 16


class Experts(nn.Module):
    """Takes the place of a layer's `mlp`. The weights are a checkpoint's `*_blocks` and `*_scales`."""

    def __init__(self, mlp: Any, gate_up: tuple[Tensor, Tensor], down: tuple[Tensor, Tensor]) -> None:
        super().__init__()
        self.router, self.limit = mlp.router, mlp.experts.limit
        self.gate_up = kernels.Mxfp4Weights.from_gpt_oss(*gate_up, stage=1, top_k=mlp.router.top_k)
        self.down = kernels.Mxfp4Weights.from_gpt_oss(*down, stage=2, top_k=mlp.router.top_k)
        self.gate_up_bias, self.down_bias = mlp.experts.gate_up_proj_bias, mlp.experts.down_proj_bias

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        out = kernels.moe_layer(
            hidden.flatten(0, -2), self.router.weight, self.gate_up, self.down, self.router.top_k,
            router_bias=self.router.bias, gate_up_bias=self.gate_up_bias, down_bias=self.down_bias, limit=self.limit,
        )  # fmt: skip
        return out.view_as(hidden), None


class Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return kernels.gemm(x, self.weight, self.bias)


def adapt(model: Any, checkpoint: list[Any]) -> Any:
    for layer, (gate_up, down) in zip(model.model.layers, checkpoint, strict=True):
        layer.mlp = Experts(layer.mlp, gate_up, down)
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            setattr(layer.self_attn, name, Linear(getattr(layer.self_attn, name)))
    return model


def random_model(config: GptOssConfig, device: str) -> tuple[Any, list[Any]]:
    """A bf16 model whose experts hold MXFP4 values exactly, and those as a checkpoint stores them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    with torch.device(device):
        model, checkpoint = GptOssForCausalLM._from_config(config, dtype=torch.bfloat16).eval(), []
        for layer in model.model.layers:
            experts, packed = layer.mlp.experts, []
            for weight in (experts.gate_up_proj, experts.down_proj):
                count, k, n = weight.shape
                blocks = torch.randint(0, 256, (count, n, k // 32, 16), dtype=torch.uint8)
                scales = torch.randint(118, 121, (count, n, k // 32), dtype=torch.uint8)
                weight.copy_(convert_moe_packed_tensors(blocks, scales))
                packed.append((blocks, scales))
            for bias in (experts.gate_up_proj_bias, experts.down_proj_bias, layer.mlp.router.bias):
                bias.normal_(std=0.1)
            checkpoint.append(packed)
    return model, checkpoint


def decode(model: Any, tokens: Tensor) -> tuple[Tensor, list[float]]:
    """The logits of the prompt and of each step after it, and each step's wall time in ms."""
    result = model(tokens[:, :PROMPT], use_cache=True)
    logits, times = [result.logits], []
    for token in tokens[:, PROMPT:].split(1, dim=1):
        logits[-1][0, 0, 0].item()  # Waits for the device.
        start = time.perf_counter()
        result = model(token, past_key_values=result.past_key_values, use_cache=True)
        result.logits[0, 0, 0].item()
        times.append((time.perf_counter() - start) * 1e3)
        logits.append(result.logits)
    return torch.cat(logits, dim=1)[0].float(), times


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--experts", type=int, default=128, help="128 is gpt-oss-120b's, 32 gpt-oss-20b's")
    parser.add_argument("--vocabulary", type=int, default=201088)
    parser.add_argument("--rounds", type=int, default=8, help="each is a request of its own")
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = GptOssConfig(
        num_hidden_layers=options.layers, num_local_experts=options.experts, vocab_size=options.vocabulary
    )
    before, checkpoint = random_model(config, device)
    requests = [torch.randint(options.vocabulary, (1, PROMPT + STEPS), device=device) for _ in range(options.rounds)]
    wide = copy.deepcopy(before).float()
    wanted = [decode(wide, tokens)[0] for tokens in requests]
    del wide
    models = {"transformers": before, "kernelpick": adapt(copy.deepcopy(before), checkpoint)}
    errors = {name: torch.empty(options.rounds, PROMPT + STEPS) for name in models}
    times: dict[str, list[float]] = {name: [] for name in models}
    for turn, (tokens, exact) in enumerate(zip(requests, wanted, strict=True)):
        for name, model in models.items():
            logits, steps_ms = decode(model, tokens)
            errors[name][turn] = (logits - exact).norm(dim=1) / exact.norm(dim=1)
            times[name] += steps_ms

    print(f"{kernels.target_name(device)}: {options.layers} layers of {options.experts} experts, one request, no graph")
    for name, error in errors.items():
        print(
            f"{name}: a decode step takes {statistics.median(times[name]):.2f} ms; a token's logits differ from "
            f"the fp32 model's by {error.median():.4f} (median), {error.max():.4f} at most"
        )
    # Rounding can swap two experts that nearly tie, in either bf16 model. That moves one token far, and through
    # attention every later token of its request a little. Hence medians, over several requests.
    goals = Goals()
    for part, rows in (("prompt", slice(PROMPT)), ("decode steps", slice(PROMPT, None))):
        ours, theirs = errors["kernelpick"][:, rows], errors["transformers"][:, rows]
        print(f"{part}, by request:", *(f"{a.median() / b.median():.2f}" for a, b in zip(ours, theirs, strict=True)))
        ratio = ours.median() / theirs.median()
        goals.at_most(f"median error in the {part}, over that of transformers in bf16", ratio.item(), 1.25)
    goals.exit()


if __name__ == "__main__":
    main()
