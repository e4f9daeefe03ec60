"""A program that is no engine, with a kernel of each awkward kind. `python launching.py NAME...` launches those."""

import os
import sys

import torch
import triton
import triton.language as tl

from kernelpick.engines import Tiles

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@triton.jit
def scale(x, out, n_elements, factor, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places, mask=places < n_elements) * factor, mask=places < n_elements)


SCALE_TILES = Tiles(
    "launching.scale",
    "2d6ac7d50abf",
    space={"BLOCK": [16, 64, 256]},
    grid={0: "cdiv(n_elements, BLOCK)"},
    limits="BLOCK < 256",
)


@triton.jit(debug=True)
def advance(offsets, values, out, BLOCK: tl.constexpr):
    """A second launch on the same tensors would read beyond `values`."""
    row = tl.program_id(0)
    start = tl.load(offsets + row)
    tl.device_assert(start <= BLOCK)
    tl.store(out + row * BLOCK + tl.arange(0, BLOCK), tl.load(values + start + tl.arange(0, BLOCK)))
    tl.store(offsets + row, start + 2 * BLOCK)


@triton.jit
def accumulate(x, total, BLOCK: tl.constexpr):
    tl.atomic_add(total + tl.arange(0, BLOCK), tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)))


@triton.jit
def add(a, b, out, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(a + places) + tl.load(b + places))


@triton.jit
def clear(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 0.0)


@triton.jit
def spoil(x, out, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.sqrt(-tl.abs(tl.load(x + places))))


@triton.jit
def embed(token_ids, slots, table, cache, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    values = tl.load(table + tl.load(token_ids + row) * WIDTH + columns)
    tl.store(cache + tl.load(slots + row) * WIDTH + columns, values)


@triton.jit
def pick(which, x, out):
    tl.store(out, tl.load(x + tl.load(which)))


@triton.jit
def follow(row_addresses, out):
    tl.store(out, tl.load(tl.load(row_addresses).to(tl.pointer_type(tl.float32))))


@triton.jit
def blend(x, out, a, b, c, d, e, f, g=2.0, BLOCK: tl.constexpr = 16):
    places = tl.arange(0, BLOCK)
    tl.store(out + places, tl.load(x + places) * g + a - b + c * d + e * f)


@triton.jit
def staged(x, out, a, b, c, d, e, num_stages: tl.constexpr):
    tl.store(out, tl.load(x) + a + b + c + d + e)


@triton.jit
def starred(x, out, a, b, c, d, e, *, WIDTH: tl.constexpr):
    tl.store(out, tl.load(x) + a + b + c + d + e)


def _prune(configs, named, **options):
    return [config for config in configs if config.kwargs["BLOCK"] <= (named | options)["width"]]


def _by_warps(call, quantiles):
    call()
    return [1.0] * 3


@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=warps) for block in (8, 32, 128) for warps in (2, 4)],
    key=["width"], prune_configs_by={"early_config_prune": _prune}, do_bench=_by_warps,
)  # fmt: skip
@triton.heuristics({"EVEN": lambda named: named["M"] % named["BLOCK"] == 0})
@triton.jit
def negate(x, out, M, width, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if EVEN:
        tl.store(out + places, -tl.load(x + places))
    else:
        tl.store(out + places, -tl.load(x + places, mask=places < M), mask=places < M)


def random(*size):
    return torch.randn(size, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1))


def numbers(*values):
    return torch.tensor(values, device=DEVICE)


def run_scale(*sizes):
    for size in sizes or (33, 64, 64, 64):
        x, out = random(size), torch.empty(size, device=DEVICE)
        scale[(triton.cdiv(size, 16),)](x, out, size, 2.5, 16)
        assert torch.equal(out, x * 2.5)


def run_negate(size=40, width=32):
    x, out = random(size), torch.empty(size, device=DEVICE)
    negate[lambda named: (triton.cdiv(size, named["BLOCK"]),)](x, out, size, width=width)
    assert torch.equal(out, -x)


def run_advance():
    advance[(2,)](numbers(16, 0), random(32), torch.empty(32, device=DEVICE), BLOCK=16)


def run_accumulate():
    accumulate[(3,)](random(48), torch.zeros(16, device=DEVICE), BLOCK=16)


def run_add():
    both = random(40)
    add[(1,)](both[1:17], both[20:36], both[1:17], BLOCK=16)


def run_clear():
    clear[(1,)](random(16), BLOCK=16)


def run_spoil():
    spoil[(1,)](random(16), random(16), BLOCK=16)


def run_embed(cache_rows=64):
    cache = torch.empty(cache_rows, 16, device=DEVICE)
    embed[(3,)](numbers(311, 7, 250), numbers(5, 41, 9), random(320, 16), cache, WIDTH=16)


def run_pick():
    pick[(1,)](numbers(3), random(8), random(1))


def run_follow():
    x = random(1 << 20)
    follow[(1,)](numbers(x.data_ptr()), random(1))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[f"run_{name}"]()
