"""`kernels.gdn_decode` against fla-core's kernel, on cold fp32 states with 16 key heads and 32 value heads.

Ours reads views of one projection, and moves every state to another slot of a pool. The peer is timed on its
ideal inputs (contiguous, a dense state, in place), and with the packing, gathering and scattering that our inputs
would cost it. Needs `pip install fla-core==0.6.2`.
"""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from benchmarks.goals import Goals
from benchmarks.judge import check, cold_count, require_gpu, side_by_side
from kernelpick import kernels
from kernelpick.kernels.ops.gdn_decode import OP

try:
    from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd
except ImportError as error:
    sys.exit(f"error: {error}\n{__doc__}")

BATCHES = (1, 8, 32, 128)


def time_batch(batch: int) -> dict[str, float]:
    shape = OP.spec.shape({"tokens": batch, "key_heads": 16, "value_heads": 32})
    new = kernels.Inputs("cuda", batch)
    given = OP.inputs(shape, new)
    views, gates = [given[name] for name in ("query", "key", "value", "a", "b")], (given["dt_bias"], given["a_log"])
    packed, out = [view.contiguous() for view in views], given["out"]
    reads, writes = torch.randperm(2 * batch, generator=new.generator, device="cuda").int().chunk(2)
    reads, writes, wide_writes = reads.clone(), writes.clone(), writes.long()
    pool = new.normal((2 * batch, 32, 128, 128), torch.float32, std=0.5)
    turns = range(cold_count(pool[:batch].nbytes))
    pools, dense = [pool.clone() for _ in turns], [pool[reads] for _ in turns]

    def fla(q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> None:
        fused_recurrent_gated_delta_rule_fwd(
            q, k, v, g=a, beta=b, A_log=gates[1], dt_bias=gates[0], scale=128**-0.5, initial_state=state,
            inplace_final_state=True, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True,
            state_v_first=True, out=out,
        )  # fmt: skip

    def around_fla(turn: int) -> None:
        state = pools[turn].index_select(0, reads)
        fla(*(view.contiguous() for view in views), state)
        pools[turn].index_copy_(0, wide_writes, state)

    contenders = {
        "ours": lambda turn: kernels.gdn_decode(*views, *gates, reads, pools[turn], out, True, write_indices=writes),
        "ideal": lambda turn: fla(*packed, dense[turn]),
        "packed": around_fla,
    }
    wanted, tolerances = (
        OP.reference(**given | {"reads": reads, "writes": writes, "state": pool, "slots": len(pool)}),
        OP.tolerance(shape),
    )
    for name, run in contenders.items():
        out.fill_(torch.nan)
        pools[0].copy_(pool)
        run(0)
        check(f"{name} at {batch}", tolerances["out"], out, wanted["out"])
        check(
            f"{name}'s state",
            tolerances["state"],
            dense[0] if name == "ideal" else pools[0][writes],
            wanted["state"][writes],
        )
    return side_by_side(contenders, turns, laps=2)


def main() -> None:
    require_gpu()
    print("batch  fla, ideal us  fla, packed us  ours us")
    times = []
    for batch in BATCHES:
        times.append(time_batch(batch))
        print(f"{batch:5}{times[-1]['ideal']:15.2f}{times[-1]['packed']:16.2f}{times[-1]['ours']:9.2f}", flush=True)
    goals = Goals()
    goals.at_most("time over fla's on ideal inputs, at worst", max(t["ours"] / t["ideal"] for t in times), 1.03)
    goals.at_least("least speed-up over pack, gather, decode, scatter", min(t["packed"] / t["ours"] for t in times), 3)
    goals.exit()


if __name__ == "__main__":
    main()
