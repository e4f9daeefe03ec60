"""AITER's tuned tables: their columns, and how a file says which one it is."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelpick.core.errors import InputError
from kernelpick.core.spec.imported import OPS
from kernelpick.core.values import Value
from kernelpick.engines.formats.reading import Declined
from kernelpick.engines.formats.text import column_key

# Columns that say how a row was measured, and choose nothing.
DETAILS = ("us1", "err1", "us2", "err2", "err", "err_ratio", "errRatio", "tflops", "bw", "_tag", "rocm")
# The time's column, by its present name first.
TIMES = ("us", "duration", "total_us", "soltimes")


@dataclass(frozen=True)
class TableLayout:
    """One table, with its present header. `config` has each column's value in the files from before it."""

    op: str
    file: str
    header: str
    config: Mapping[str, Value | None]
    tokens: str = "M"

    @property
    def columns(self) -> list[str]:
        return self.header.split(",")

    @property
    def has_units(self) -> bool:
        return "cu_num" in self.columns

    @property
    def untuned_file(self) -> str:
        return self.file.replace("tuned", "untuned")

    def age(self, columns: Collection[str]) -> int:
        """Greater for a later AITER's columns. Of one release's MoE files, only some have gfx."""
        if "us1" not in self.columns:
            return sum(name in columns for name in ("cu_num", "gfx"))
        return sum(name in columns for name in ("cu_num", "us1", "us2")) + ("us" in columns and "us1" in columns)


def _ck(op: str, file: str, key: str, libtype: bool) -> TableLayout:
    header = f"{key},{'libtype,' * libtype}kernelId,splitK,us,kernelName,tflops,bw,errRatio"
    config: dict[str, Value | None] = {"kernelId": None, "splitK": 0, "kernelName": ""}
    tokens = "m" if key.islower() else "M"
    return TableLayout(f"aiter.{op}", file, header, config | ({"libtype": "ck"} if libtype else {}), tokens)


_MNK = "gfx,cu_num,M,N,K"
_MXSCALE = "batched_gemm_a8w8_blockscale_mxscale"
_MOE_SIZES = "gfx,cu_num,token,model_dim,inter_dim,expert,topk"
_MOE_KINDS = "act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,doweight_stage1"
_MOE_CONFIG: dict[str, Value | None] = {"block_m": None, "ksplit": 0, "kernelName1": "", "kernelName2": ""}

LAYOUTS = {
    layout.op: layout
    for layout in (
        TableLayout(
            "aiter.bf16_gemm",
            "bf16_tuned_gemm",
            f"{_MNK},bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw",
            {"libtype": None, "solidx": None, "splitK": 0, "kernelName": ""},
        ),
        _ck("a8w8_gemm", "a8w8_tuned_gemm", f"{_MNK},q_dtype_w", False),
        _ck("a8w8_bpreshuffle_gemm", "a8w8_bpreshuffle_tuned_gemm", f"{_MNK},q_dtype_w", True),
        _ck("a8w8_blockscale_gemm", "a8w8_blockscale_tuned_gemm", _MNK, True),
        _ck("a8w8_blockscale_bpreshuffle_gemm", "a8w8_blockscale_bpreshuffle_tuned_gemm", _MNK, True),
        _ck("a4w4_blockscale_gemm", "a4w4_blockscale_tuned_gemm", _MNK, False),
        _ck("bf16_batched_gemm", "bf16_tuned_batched_gemm", "gfx,cu_num,B,M,N,K", False),
        _ck("a8w8_batched_gemm", "a8w8_tuned_batched_gemm", "gfx,cu_num,B,M,N,K", False),
        _ck("mxscale_batched_gemm", f"{_MXSCALE}_tuned", "gfx,b,m,n,k", True),
        _ck("mxscale_bpreshuffle_batched_gemm", f"{_MXSCALE}_bpreshuffle_tuned", "gfx,b,m,n,k", True),
        TableLayout(
            "aiter.fmoe",
            "tuned_fmoe",
            f"{_MOE_SIZES},{_MOE_KINDS},block_m,ksplit,us1,kernelName1,err1,us2,kernelName2,err2,us,"
            "run_1stage,xbf16,flat,tflops,bw,_tag",
            _MOE_CONFIG | {"run_1stage": 0, "xbf16": 0, "flat": 0},
            "token",
        ),
        TableLayout(
            "aiter.fhmoe",
            "tuned_fhmoe",
            f"{_MOE_SIZES},shared_expert_id,{_MOE_KINDS},hidden_pad,intermediate_pad,gate_mode,"
            "block_m,ksplit,kernelName1,kernelName2",
            _MOE_CONFIG,
            "token",
        ),
        TableLayout(
            "aiter.gdn_decode",
            "gdr_decode_tuned",
            "arch,dtype,state_dtype,b,sq,num_k_heads,num_v_heads,head_k_dim,head_v_dim,"
            "NUM_BLOCKS_PER_V_DIM,NUM_WARPS,WARP_THREADS_K,duration",
            {"NUM_BLOCKS_PER_V_DIM": None, "NUM_WARPS": None, "WARP_THREADS_K": None},
            "b",
        ),
    )
}
COLUMNS = {column for layout in LAYOUTS.values() for column in layout.columns}
# Key columns that came later, whose default is what the earlier files meant. The others must be there.
LATER_KEYS = {"aiter.bf16_gemm": "bpreshuffle", "aiter.a8w8_gemm": "q_dtype_w", "aiter.fmoe": "doweight_stage1"}

PLAN_ADVICE = "lists shapes, and no winners. `kernelpick plan FILE` makes a campaign of those that have an op, if any"
_NOT_IMPORTED = {
    "untuned": PLAN_ADVICE,
    "chunk_gdn": "is AITER's table for chunked GDN prefill, in which four sizes change from call to call, not one",
    "grouped_fmoe": "is AITER's table for its grouped MoE, which has another rule than tuned_fmoe and is not imported",
    "asm_a8w8": "is AITER's list for its assembly GEMM, which names no device and no kernel",
}
_TOLD_BY_COLUMN = {
    "shared_expert_id": "aiter.fhmoe",
    "model_dim": "aiter.fmoe",
    "num_v_heads": "aiter.gdn_decode",
    "solidx": "aiter.bf16_gemm",
}


def decline_by_name(path: Path) -> None:
    for mark, reason in _NOT_IMPORTED.items():
        if mark in plain_name(path):
            raise Declined(f"{path} {reason}")


def plain_name(path: Path) -> str:
    return re.sub(r"[\s-]+", "_", path.name.lower())


def layout_of(path: Path, columns: Collection[str]) -> TableLayout:
    """`columns` are keys. Several GEMM tables share a header, and then only the name tells."""
    if not any(column_key(name) in columns for layout in LAYOUTS.values() for name in layout.config):
        raise Declined(f"{path} {PLAN_ADVICE}")
    told = [LAYOUTS[op] for column, op in _TOLD_BY_COLUMN.items() if column in columns]
    named = [layout for layout in LAYOUTS.values() if layout.file in plain_name(path)]
    if not (told or named):
        names = ", ".join(layout.file for layout in LAYOUTS.values() if "kernelId" in layout.config)
        raise InputError(f"{path} could be any of AITER's tables with these columns. Put one in its name: {names}")
    layout = (told or named)[0]
    keys = [layout.tokens, *(field.name for field in OPS[layout.op].fields)]
    # The first MoE files named their one kernel in `tag`.
    kernels = [name for name in layout.config if name.startswith("kernelName") and "tag" not in columns]
    for name in (*keys, *kernels, *(name for name, default in layout.config.items() if default is None)):
        if column_key(name) not in columns and name != LATER_KEYS.get(layout.op):
            raise InputError(f"{path} lacks the column {name} of AITER's {layout.file}; add it")
    # Read as a config, a key of another table would merge rows that differ in it.
    for name in ("b", "q_dtype_w", "w_scale_block"):
        if name in columns and name not in map(column_key, keys):
            raise InputError(f"{path} has the key column {name}, which AITER's {layout.file} lacks. Check its name")
    return layout
