"""The child's side of `verification`: the lookups that AITER's own calls make."""

from __future__ import annotations

import importlib
import inspect
import pickle
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelpick.core.hardware.target import Target
from kernelpick.core.snapshot.imported.rows import ImportedRow
from kernelpick.core.values import Values, spell
from kernelpick.engines.aiter import installed
from kernelpick.engines.aiter.ops import dense, expert_weights, experts, tuners
from kernelpick.engines.aiter.ops.calls import logged
from kernelpick.engines.aiter.ops.table_op import dtype_of
from kernelpick.engines.aiter.placement import MEASURED
from kernelpick.engines.aiter.tables import LAYOUTS
from kernelpick.engines.aiter.verification import Verified
from kernelpick.tuner.child.failures import summarise


def _found_for(table: str, family: Values, tokens: int) -> Mapping[str, Any] | None:
    """The cells that AITER goes by, or those of them that it shows."""
    from aiter import tuned_gemm
    from aiter.jit.core import AITER_CONFIGS
    from aiter.ops import gemm_op_a4w4, gemm_op_a8w8

    if table == experts.TABLE:
        return _expert_kernels(family, tokens)
    sizes, path = (tokens, family["N"], family["K"]), getattr(AITER_CONFIGS, f"{installed.VARIABLES[table]}_FILE")
    found: Mapping[str, Any] | None
    if table == dense.TABLE:
        kinds = map(family.get, ("bias", "dtype", "outdtype", "scaleAB", "bpreshuffle"))
        found = tuned_gemm.get_GEMM_A16W16_config(*sizes, *kinds)
        return found if found and "us" in found else None
    if "q_dtype_w" in family:
        found = gemm_op_a8w8.get_GEMM_config_with_quant_type(*sizes, dtype_of(family["q_dtype_w"]), path)
    else:
        found = (
            gemm_op_a4w4.get_GEMM_config(*sizes) if "a4w4" in table else gemm_op_a8w8.get_CKGEMM_config(*sizes, path)
        )
    return found


def _expert_kernels(family: Values, tokens: int) -> dict[str, str] | None:
    import aiter

    module = importlib.import_module("aiter.fused_moe")
    with logged() as lines:
        module.get_2stage_cfgs.__wrapped__(
            module.get_padded_M(tokens),
            *map(family.get, ("model_dim", "inter_dim", "expert", "topk")),
            *(dtype_of(family[name]) for name in ("dtype", "q_dtype_a", "q_dtype_w")),
            getattr(aiter.QuantType, family["q_type"].partition(".")[2]),
            family["use_g1u1"],
            getattr(aiter.ActivationType, family["act_type"].partition(".")[2]),
            family["doweight_stage1"], 0, 0,
            gate_mode="interleave" if expert_weights.interleaves(family) else "separated",
        )  # fmt: skip
    return experts.kernels_in(lines)


def _difference(row: ImportedRow) -> str | None:
    tokens, config = row.entries[0]
    where = f"{LAYOUTS[row.op].file}.csv, {spell(row.family)} tokens={tokens}"
    if (found := _found_for(row.op, row.family, int(tokens))) is None:
        return f"{where}: AITER finds no row"
    # pandas reads an empty cell as NaN.
    other = {name: found[name] for name in config if name in found and str(found[name]) != str(config[name] or "nan")}
    other = {name: value for name, value in other.items() if value != config[name]}
    return f"{where}: AITER picks {spell(other)}" if other else None


def _rebuild(module: str) -> None:
    from aiter.jit import core

    if module == installed.OPUS:
        tuners.build_opus()
        return
    arguments = core.get_args_of_build(module) | {"md_name": module}
    core.clear_build(module)
    core.build_module(**{k: v for k, v in arguments.items() if k in inspect.signature(core.build_module).parameters})


def _unbuilt(rows: Iterable[ImportedRow]) -> list[str]:
    return sorted({str(installed.module_of(row)) for row in rows if not installed.is_built(row)})


def answer(tuned: Sequence[ImportedRow], new: Sequence[ImportedRow], rebuild: bool) -> Verified:
    from aiter.jit.utils.chip_info import get_cu_num, get_gfx_runtime

    device = Target(get_gfx_runtime(), get_cu_num())
    unbuilt = _unbuilt(row for row in new if row.target == device)
    if rebuild:
        for module in unbuilt:
            _rebuild(module)
        # Imported rows may hide one another in a build, as they would without us.
        unbuilt = _unbuilt(row for row in new if row.target == device and row.generation == MEASURED)
    differences = [_difference(row) for row in tuned if row.target == device]
    return Verified(device.name, differences.count(None), list(filter(None, differences)), unbuilt)


def main(path: Path) -> None:
    found: Verified | str
    try:
        found = answer(*pickle.loads(path.read_bytes()))
    except Exception as error:  # noqa: BLE001 - the process boundary.
        found = summarise(error)
    path.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
