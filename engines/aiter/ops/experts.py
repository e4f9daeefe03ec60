"""`aiter.fmoe_kernels`: the whole of `fused_moe` under each row, so that sorting and quantising count."""

from __future__ import annotations

import functools
import importlib
import itertools
import os
import re
import tempfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch import Tensor

from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.snapshot.imported.rules import moe_size
from kernelpick.core.spec.fields import family_of
from kernelpick.core.values import Value, Values
from kernelpick.engines.aiter.export import table_text
from kernelpick.engines.aiter.ops import expert_weights, mx, tuners
from kernelpick.engines.aiter.ops.calls import logged, swapped
from kernelpick.engines.aiter.ops.expert_weights import BF16, BLOCKS, FP4, INT4, MX
from kernelpick.engines.aiter.ops.table_op import FP8, fp8_rule, table_op
from kernelpick.engines.aiter.placement import INCUMBENT
from kernelpick.kernels.authoring.op import Op, Shape
from kernelpick.kernels.shared.aiter import Config

TABLE = "aiter.fmoe"
_HIT = re.compile(r"using \w+(?: xbf16)? \(kernelName1=(.*?), kernelName2=(.*?)\) for")
# A variant is named for its first stage, by how that kernel's name starts.
_FIRST_STAGES = {"ck": "moe_ck2stages", "cktile": "cktile_", "asm": "_ZN", "flydsl": "flydsl_", "opus": "opus_"}
_ONE_STAGE = "asm_1stage"
# FlyDSL's stages make tens of thousands of pairs. Where both have this many kernels, one pair in so many is listed.
_MANY, _ONE_IN = 32, 8
_NEVER = 2**40


def _listing(library: str, shape: Shape) -> Iterator[dict[str, Value]]:
    expert_weights.require_tunable(shape)
    stages: dict[tuple[int, bool], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stage, name, block_m, *flags in tuners.tasks(TABLE, Values(shape, tokens=moe_size(shape["tokens"]))):
        flat, is_sorted_between = (*flags, 0, 0)[:2]
        if not stage.startswith(_ONE_STAGE):
            stages[int(block_m), bool(is_sorted_between)][stage].append(name)
        elif library == _ONE_STAGE:
            yield _row(block_m, name, "") | {"run_1stage": 1, "xbf16": int(stage != _ONE_STAGE), "flat": int(flat)}
    for (block_m, _), own in stages.items() if library != _ONE_STAGE else ():
        firsts = [name for name in own["stage1"] if name.startswith(_FIRST_STAGES[library])]
        yield from (_row(block_m, *pair) for pair in _pairs(firsts, own["stage2"]))


def _pairs(firsts: Sequence[str], seconds: Sequence[str]) -> Iterator[tuple[str, str]]:
    is_thinned = min(len(firsts), len(seconds)) >= _MANY
    for first, second in itertools.product(firsts, seconds):
        if first.startswith("cktile_") and not second.startswith("cktile_"):  # AITER would take the first for CK's.
            continue
        if not (is_thinned and second.startswith("flydsl_") and zlib.crc32(f"{first}{second}".encode()) % _ONE_IN):
            yield first, second


def _row(block_m: int, first: str, second: str) -> dict[str, Value]:
    split = re.search(r"_sk(\d+)$", first)
    names = {"kernelName1": first[: split.start()] if split else first, "kernelName2": second}
    flags = {"run_1stage": 0, "xbf16": 0, "flat": 0}
    return {"block_m": int(block_m), "ksplit": int(split[1]) if split else 0, **names, **flags}


def kernels_in(lines: Sequence[str]) -> dict[str, str] | None:
    """Those of the row that a lookup logged. For some rows it names them, and then runs its default all the same."""
    hit = next(filter(None, map(_HIT.search, lines)), None)
    if hit is None or any("no tuned" in line for line in lines):
        return None
    return {"kernelName1": hit[1].strip("'"), "kernelName2": hit[2].strip("'")}


@functools.lru_cache(maxsize=64)
def _lookup_with(family: Values, size: int, config: Values) -> Callable[..., Any]:
    """AITER's own lookup, over a table that has only this row."""
    from aiter.jit.utils.chip_info import get_cu_num, get_gfx_runtime

    module = importlib.import_module("aiter.fused_moe")
    real = module.get_2stage_cfgs.__wrapped__
    row = ImportedRow(TABLE, family, Target(get_gfx_runtime(), get_cu_num()), ((size, config),))

    @functools.cache
    def lookup(*key: Any, **more: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder, logged() as lines:
            (path := Path(folder, "tuned_fmoe.csv")).write_text(table_text(TABLE, [row]))
            with swapped(module, cfg_2stages=None, AITER_CONFIGS=SimpleNamespace(AITER_CONFIG_FMOE_FILE=str(path))):
                found = real(*key, **more)
        if not kernels_in(lines):
            raise NotImplementedError(f"AITER passes over this row: {lines[-1:]}")
        return found

    return lookup


def _launch(
    library: str, config: Config, shape: Shape, x: Tensor, weights: Tensor, ids: Tensor,
    w1: Tensor, w1_scale: Any, w2: Tensor, w2_scale: Any, *_: Any,
) -> Tensor:  # fmt: skip
    import aiter

    module, activations = importlib.import_module("aiter.fused_moe"), shape["q_dtype_a"]
    if shape["q_type"] == MX and shape["q_dtype_w"] != INT4:
        w1_scale, w2_scale = mx.as_e8m0(w1_scale), mx.as_e8m0(w2_scale)
    if shape["q_dtype_w"] in (FP4, INT4):
        w1, w2 = (w.view(aiter.dtypes.fp4x2 if shape["q_dtype_w"] == FP4 else aiter.dtypes.i4x2) for w in (w1, w2))
    w1.is_shuffled = w2.is_shuffled = True  # type: ignore[attr-defined]
    options: dict[str, Any] = {"gate_mode": "interleave"} if expert_weights.interleaves(shape) else {}
    if shape["act_type"] == "ActivationType.Situv2":
        options |= {"beta": expert_weights.SITU_BETA, "linear_beta": expert_weights.SITU_LINEAR_BETA}
    # For MX experts AITER derives the activations' dtype, from the count of tokens and these. Here it is the family's.
    bound = _NEVER if activations == BF16 else 0
    variables = {"AITER_SITUV2_A8W4": activations in FP8, "AITER_SITUV2_A4W4": activations == FP4}
    variables = {name: str(int(on)) for name, on in (variables | {"AITER_BF16_FP8_MOE_BOUND": bound}).items()}
    changes: dict[str, Any] = {"_SWIGLU_MXFP4_BF16_BOUND": bound} if shape["q_type"] == MX else {}
    if library != INCUMBENT:
        changes["get_2stage_cfgs"] = _lookup_with(family_of(shape), moe_size(len(x)), Values(config))
    with mock.patch.dict(os.environ, variables), swapped(module, **changes):
        result: Tensor = module.fused_moe(
            x, w1, w2, weights, ids,
            activation=getattr(aiter.ActivationType, shape["act_type"].partition(".")[2]),
            quant_type=getattr(aiter.QuantType, shape["q_type"].partition(".")[2]),
            doweight_stage1=shape["doweight_stage1"], w1_scale=w1_scale, w2_scale=w2_scale, **options,
        )  # fmt: skip
    return result


def make_op() -> Op:
    sizes = {"tokens": 16, "model_dim": 1024, "inter_dim": 256, "expert": 8, "topk": 2}
    kinds = [(BF16, BF16, "QuantType.No"), *((fp8, fp8, BLOCKS) for fp8 in FP8), (FP4, FP4, MX), (FP8[0], FP4, MX)]
    return table_op(
        TABLE,
        dict.fromkeys([*_FIRST_STAGES, _ONE_STAGE], f"(q_type != '{MX}' or arch == 'gfx950')"),
        _listing,
        _launch,
        lambda *_: 1,
        f"{fp8_rule('q_dtype_w')} and (q_dtype_w != '{FP4}' or arch == 'gfx950')",
        inputs=expert_weights.inputs,
        reference=expert_weights.reference,
        tolerance=expert_weights.tolerance,
        cold=["w1", "w1_scale", "w2", "w2_scale"],
        cold_share=expert_weights.active_share,
        examples=[sizes | dict(zip(("q_dtype_a", "q_dtype_w", "q_type"), kind, strict=True)) for kind in kinds],
    )
