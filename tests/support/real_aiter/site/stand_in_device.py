"""AITER's GEMM kernels in PyTorch. Each is held to its real signature, and reads its operands in the real layout.

A kernel that is asked for by name or number is faster than a default. `STAND_IN_TROUBLE` lists faults to have.
"""

import functools
import inspect
import os
import re
import runpy
import sys
import time
import types
from pathlib import Path

import torch

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4_PAIRS = torch.cartesian_prod(FP4_VALUES, FP4_VALUES).flip(1)  # The even element is in the low four bits.
TROUBLE = os.environ.get("STAND_IN_TROUBLE", "").split()
DEFAULT_S = 0.01
calls = []


def unshuffled(w):
    """From `shuffle_weight`'s tiles of 16 rows by 16 bytes."""
    tiles = w.view(torch.uint8).view(-1, w.shape[-1] * w.element_size() // 16, 16, 16)
    return tiles.transpose(1, 2).reshape(*w.shape[:-1], -1).view(w.dtype)


def unshuffled_powers(scale, rows, groups):
    """From `e8m0_shuffle`'s tiles of 32 rows by 8 groups."""
    assert scale.dtype == torch.float8_e8m0fnu and scale.shape[1] % 8 == 0
    n, g = torch.arange(rows)[:, None], torch.arange(groups)
    places = n // 32 * 32 * scale.shape[1] + g // 8 * 256 + g % 4 * 64 + n % 16 * 4 + g // 4 % 2 * 2 + n // 16 % 2
    return (scale.view(torch.uint8).flatten()[places].float() - 127).exp2()


def from_fp4(codes):
    assert codes.dtype == torch.float4_e2m1fn_x2
    return torch.embedding(FP4_PAIRS, codes.view(torch.uint8).int()).flatten(-2)


def summed(x, w, parts, dtype):
    """Parts of K are added in the result's dtype, as atomic adds do."""
    total = torch.zeros(len(x), len(w), dtype=dtype)
    for a, b in zip(x.chunk(max(parts or 1, 1), 1), w.chunk(max(parts or 1, 1), 1), strict=True):
        total += (a.float() @ b.float().T).to(dtype)
    return total


def scaled(name, given):
    x, w, *_ = given.values()
    x_scale, w_scale, *_ = (value for key, value in given.items() if "scale" in key)
    out = next(value for key, value in given.items() if key in ("Out", "out", "y", "Y"))
    if "shuffle" in name or "a4w4" in name or "asm" in name or "8wave" in name:
        w = unshuffled(w.view(-1, x.shape[1]))
    if "a4w4" in name:
        assert len(out) % 32 == 0
        x, w = from_fp4(x), from_fp4(w)
        x = x * unshuffled_powers(x_scale, len(x), x.shape[1] // 32).repeat_interleave(32, 1)
        w = w * unshuffled_powers(w_scale, len(w), w.shape[1] // 32).repeat_interleave(32, 1)
    elif "blockscale" in name:
        x_scale = x_scale.view(-1, len(x)).T if "shuffle" in name else x_scale
        x = x.float() * x_scale.repeat_interleave(128, 1)
        w = w.float() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(w)]
    else:
        x, w = x.float() * x_scale, w.float() * w_scale.view(-1, 1)
    split = given.get("log2_k_split", given.get("splitK", 0))
    out[: len(x)] = summed(x, w, split if "asm" in name and "a4w4" not in name else 2**split, out.dtype)
    return out


def dense(x, w, bias, out, parts=1, is_shuffled=False):
    product = summed(x, unshuffled(w) if is_shuffled else w, parts, out.dtype)
    return out.copy_(product if bias is None else product + bias)


def fresh(x, w, dtype=None):
    return x.new_empty(len(x), len(w), dtype=dtype)


DENSE = {
    "_gemm_a16w16_asm": lambda g: dense(g.A, g.B, g.bias, g.out, g.splitK, g.bpreshuffle),
    "wv_splitk_small_fp16_bf16": lambda g: dense(g.in_b, g.in_a, None, g.out_c),
    "flydsl_hgemm": lambda g: dense(g.a, g.b, g.bias, fresh(g.a, g.b), g.split_k, g.b_preshuffle),
    "gemm_a16w16": lambda g: dense(g.x, g.w, g.bias, fresh(g.x, g.w, g.dtype)),
    "_opus_gemm_a16w16_tune_raw": lambda g: dense(g.XQ[0], g.WQ[0], g.bias, g.Y[0]),
    "hipb_mm": lambda g: dense(g.mat1, g.mat2.T, g.bias, fresh(g.mat1, g.mat2.T, g.out_dtype), 1, g.bpreshuffle),
    "hipb_create_extension": lambda g: None,
    "hipb_findallsols": lambda g: [700001, 700002, 700003],
}


def kernel(declared):
    name, signature = declared.__name__, inspect.signature(declared)

    @functools.wraps(declared)
    def call(*arguments, **options):
        bound = signature.bind(*arguments, **options)
        bound.apply_defaults()
        given = bound.arguments
        calls.append((name, {key: value for key, value in given.items() if isinstance(value, int | str)}))
        if name.startswith("wv_splitk"):
            time.sleep(DEFAULT_S)
        if name in DENSE:
            return DENSE[name](types.SimpleNamespace(**given))
        if not re.search(r"a8w8|a4w4|gemm_a8$", name):
            raise NotImplementedError(f"{name} needs a GPU")
        if "picky" in TROUBLE and given.get("kernelId", 0) % 2:
            raise RuntimeError("This GEMM is not supported!")
        if not (name.endswith(("tune", "gemm_a8", "preshuffle")) or given.get("kernelName")):
            time.sleep(DEFAULT_S)
        out = scaled(name, given)
        return out.mul_(2) if "wrong" in TROUBLE and name.endswith("cktile_tune") else out

    return call


def compiled(core, module, declared):
    """As `compile_ops`, which builds a module at its first call."""
    run = kernel(declared)

    @functools.wraps(declared)
    def call(*arguments, **options):
        if not Path(core.get_user_jit_dir(), f"{module}.so").exists():
            core.build_module(module, *[""] * 11)
        return run(*arguments, **options)

    return call


def install_builds(core):
    """A build runs AITER's own generator, where it is given one, and its binary holds the names that came of that."""
    real = core.build_module

    @functools.wraps(real)
    def build_module(*arguments, **options):
        given = inspect.signature(real).bind(*arguments, **options).arguments
        module, blob = given["md_name"], Path(core.bd_dir, given["md_name"], "blob")
        with Path(core.get_user_jit_dir(), "builds").open("a") as log:
            print(module, file=log)
        if "slow" in TROUBLE and module.endswith("blockscale_tune"):
            time.sleep(1)
        if "broken" in TROUBLE and module.endswith("blockscale_tune"):
            raise RuntimeError(f"[aiter] build [{module}] under {blob} failed !!!!!!")
        if "--tune_file " in given["blob_gen_cmd"]:
            blob.mkdir(parents=True, exist_ok=True)
            sys.argv, path = given["blob_gen_cmd"].format(blob).split(), list(sys.path)
            sys.path.insert(0, str(Path(sys.argv[0]).parent))
            runpy.run_path(sys.argv[0], run_name="__main__")
            sys.path[:] = path
        names = (name for header in blob.glob("*_lookup.h") for name in re.findall(r'"(\w+)"', header.read_text()))
        Path(core.get_user_jit_dir(), f"{module}.so").write_text("\0".join(["", *names, ""]))

    core.build_module = build_module
    torch.cuda.current_stream = lambda device=None: types.SimpleNamespace(cuda_stream=0)
    linear = torch.nn.functional.linear
    torch.nn.functional.linear = lambda *arguments: time.sleep(DEFAULT_S) or linear(*arguments)


def install(module):
    """FlyDSL's and Triton's launchers are Python."""
    names = "flydsl_hgemm flydsl_preshuffle_gemm_a8 flydsl_8wave_gemm_a8 gemm_a16w16 gemm_a8w8_blockscale_preshuffle"
    for name in filter(vars(module).__contains__, names.split()):
        setattr(module, name, kernel(getattr(module, name)))
