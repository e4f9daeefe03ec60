"""Calling vLLM's launcher and kernel as its MoE layer does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import CPU, PRODUCTS, Target, parse_target
from kernelpick.engines.excerpt import Excerpt
from kernelpick.engines.formats.vllm_names import device_names
from kernelpick.engines.vllm.triton_moe import problem
from kernelpick.engines.vllm.triton_moe.installation import MOE
from kernelpick.engines.vllm.triton_moe.loader import QUANTISATION
from kernelpick.engines.vllm.triton_moe.stand_ins import Platform, stand_ins
from kernelpick.kernels.authoring.launch import cdiv, tl, triton
from kernelpick.kernels.authoring.op import Shape
from kernelpick.kernels.runtime import hardware

KERNEL, LAUNCHER = "fused_moe_kernel", "invoke_fused_moe_triton_kernel"
# Triton compiles apart for counts that 16 divides. These two never reach an address, so the code comes out the same.
_COUNTS = ["EM", "num_valid_tokens"]
# With this many experts for each pair, vLLM does not sort, and gives each pair a tile of its own.
_SPARSE = 4


def this_device() -> tuple[Target, str]:
    """What this process launches on or compiles for, and vLLM's name for it."""
    if torch.cuda.is_initialized():
        target, reported = hardware.target_of(torch.cuda.current_device()), torch.cuda.get_device_name()
        return target, device_names(target)[0] if target.product and device_names(target) else reported
    try:
        arch = triton.runtime.driver.active.get_current_target().arch
    except RuntimeError:  # Triton has no driver: there is no GPU, and nothing is being compiled.
        return CPU, "cpu"
    target = parse_target(arch if isinstance(arch, str) else f"sm_{arch}")
    # A compiling child knows only the architecture. A wrong guess leaves the shipped configs to compile at first use.
    product = next((name for name, product in PRODUCTS.items() if product.arch == target.arch), None)
    return target, device_names(parse_target(product))[0] if product else target.arch


class _AsIfOnGpu(Tensor):
    """vLLM picks its TMA path by the weights' device, and a compilation on `meta` must take the same path."""

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cuda")


def launcher(root: Path, platform: Platform, any_count: bool = True) -> Callable[..., None]:
    """Gives `launch(config, *inputs)`. With `any_count`, a config is compiled once for all token counts."""
    excerpt = Excerpt(root, stand_ins(root, platform) | {"triton": triton, "tl": tl})
    invoke, kernel = excerpt.get(MOE, LAUNCHER), excerpt.get(MOE, KERNEL)
    if missing := {*_COUNTS, "naive_block_assignment"} - set(kernel.arg_names):
        raise ImportError(f"its {KERNEL} has no parameter {min(missing)}")
    if any_count:
        excerpt.scope(MOE)[KERNEL] = triton.jit(kernel.fn, do_not_specialize=_COUNTS)

    def launch(
        config: Mapping[str, Any], shape: Shape, topk_ids: Tensor, topk_weights: Tensor,
        order: Tensor, owners: Tensor, totals: Tensor,
        x: Tensor, x_scale: Tensor | None, w1: Tensor, w1_scale: Tensor | None,
        h: Tensor, h_scale: Tensor | None, w2: Tensor, w2_scale: Tensor | None, up: Tensor, down: Tensor,
    ) -> None:  # fmt: skip
        tile, pairs, experts = config["BLOCK_SIZE_M"], topk_ids.numel(), shape["experts"] * shape["expert_ranks"]
        if tile not in problem.ROW_TILES:
            raise InputError(f"BLOCK_SIZE_M must be one of {problem.ROW_TILES}, got {tile}")
        row, length = problem.ROW_TILES.index(tile), problem.sorted_length(pairs, experts, tile)
        sorting: tuple[Tensor | None, ...] = order[row, :length], owners[row, : cdiv(length, tile)], totals[row, :1]
        if shape["expert_ranks"] == 1 and _SPARSE * pairs <= experts:
            sorting = None, topk_ids.view(-1), totals[row, 4:5]
        block = QUANTISATION[shape["dtype"]][1]
        for a, a_scale, w, w_scale, out in ((x, x_scale, w1, w1_scale, up), (h, h_scale, w2, w2_scale, down)):
            if block:
                a, w = (codes.view(problem.fp8_on(platform.target.arch)) for codes in (a, w))
            is_down = out is down
            invoke(
                a, w.as_subclass(_AsIfOnGpu) if w.is_meta else w, out, a_scale, w_scale,
                topk_weights if is_down else None, *sorting, is_down, 1 if is_down else shape["top_k"], dict(config),
                compute_type=tl.bfloat16, use_fp8_w8a8=block is not None, use_int8_w8a8=False, use_int8_w8a16=False,
                use_int4_w4a16=False, per_channel_quant=False, block_shape=block and list(block),
            )  # fmt: skip

    return launch
