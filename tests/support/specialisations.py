"""`python -m tests.support.specialisations TARGET`: what Triton would compile after a warm-up, found without a GPU.

The ops run on CPU tensors as if on that target. Triton works out each launch's specialisation, and stops there.
"""

import json
import sys

import torch
import triton

from kernelpick import kernels
from kernelpick.core.hardware.target import parse_target
from kernelpick.kernels.runtime import hardware
from kernelpick.tuner.child.compiler import use_offline_driver


def model():
    """Shipped families, untuned ones, and tensors that are laid out otherwise than the tuner's."""

    def new(*size, dtype=torch.bfloat16):
        return torch.empty(size, dtype=dtype)

    router, weight, state = new(896, 7168), new(272, 528), new(8, 2, 32, 32, dtype=torch.float32)
    gate_up, down = (
        kernels.Mxfp4Weights.from_plain(
            torch.zeros(8, n, k // 2, dtype=torch.uint8), torch.full((8, n, k // 32), 120, dtype=torch.uint8)
        )
        for n, k in ((256, 256), (256, 128))
    )

    def step(tokens):
        logits, wide = kernels.router_projection(new(tokens, 7168), router), new(tokens, 1, 600)
        kernels.router_topk(logits, new(896), 16, renormalize=False)
        kernels.router_scores(logits, None)
        kernels.gemm(wide[:, 0, 1:529], weight)
        kernels.clamped_swiglu(*new(tokens, 6144).chunk(2, dim=1), 7.0)
        kernels.attention_head_gate(new(tokens, 3, 40), new(tokens, 3))
        kernels.unpack_query(kernels.pack_query(new(tokens, 6, 80), 2), 6, 80)
        q, k, v, a, b = wide[..., :196].split([64, 64, 64, 2, 2], dim=2)
        q, k, v = (part.unflatten(2, (2, 32)) for part in (q, k, v))
        slots = new(tokens, dtype=torch.int64)
        kernels.gdn_decode(q, k, v, a, b, new(2), new(2), slots, state, new(*v.shape), True)
        kernels.moe_layer(new(tokens, 256), new(8, 256), gate_up, down, 2, gate_up_bias=new(8, 256))

    return step


def main(name):
    target, seen = parse_target(name), set()
    hardware.target_of = lambda device: target
    use_offline_driver(target, target.facts["lds_bytes"])
    triton.knobs.runtime.jit_cache_hook = lambda **details: seen.add(f"{details['fn'].name} {details['key']}") or True
    for op in kernels.registry.builtin_ops().values():
        op.runs.update({variant: lambda *_: None for variant in op.runs if variant not in op.replayable})
    step = model()
    step(1)
    step(4)
    first = len(seen)
    kernels.warm_up(700)
    warmed = set(seen)
    for tokens in (*range(1, 70), *range(70, 701, 9), *range(80, 701, 16)):
        step(tokens)
    print(json.dumps({"first": first, "warmed": len(warmed), "late": sorted(seen - warmed)}))


if __name__ == "__main__":
    main(sys.argv[1])
