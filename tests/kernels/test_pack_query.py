import random

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels.ops.pack_query import PACK, UNPACK
from tests.support.harness import golden
from tests.support.kernel_checks import assert_matches_reference, every_variant, sample_candidates, target_for


@pytest.mark.interpreted
@pytest.mark.parametrize("number", range(4))
def test_golden_vectors(device, number):
    v = golden(f"rpa_layout_{number}", device)
    for what, packed in every_variant(PACK, device, lambda: kernels.pack_query(v["q"], v["k"].shape[1])):
        assert packed.dtype == v["q"].dtype
        assert torch.equal(packed, v["q_packed"]), what
    for what, out in every_variant(UNPACK, device, lambda: kernels.unpack_query(v["o_packed"], *v["o"].shape[1:])):
        assert torch.equal(out, v["o"]), what


@pytest.mark.interpreted
@pytest.mark.parametrize("op", [PACK, UNPACK], ids=lambda op: op.name)
@pytest.mark.parametrize("example", [1, 2])
def test_all_variants_give_the_same_bytes(device, op, example):
    shape = op.spec.shape(op.examples[example])
    for candidate in sample_candidates(op, shape, target_for(device), 2):
        assert_matches_reference(op, candidate, shape, device)


def test_any_bits_survive_the_round_trip(device):
    draw, new = random.Random(0), kernels.Inputs(device)
    for _ in range(40 if device == "cpu" else 5):
        dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint8])
        kv_heads, head_dim = draw.randint(1, 3), draw.choice([1, 64, 128, 130])
        size = (draw.randint(0, 4), kv_heads * draw.randint(1, 5), 2 * head_dim * dtype.itemsize)
        q = new.integers(size, torch.uint8, 0, 256).view(dtype)[..., head_dim:]  # With NaNs of every kind.
        back = kernels.unpack_query(kernels.pack_query(q, kv_heads), *q.shape[1:])
        assert (back.dtype, back.shape) == (dtype, q.shape)
        assert not q.numel() or torch.equal(
            *(t.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in (back, q))
        )


def test_one_kv_head_without_padding_makes_no_copy(device):
    q = torch.ones(3, 8, 128, dtype=torch.bfloat16, device=device)
    packed = kernels.pack_query(q, 1)
    assert (packed.shape, packed.data_ptr()) == ((1, 3, 4, 2, 128), q.data_ptr())
    assert kernels.unpack_query(packed, 8, 128).data_ptr() == q.data_ptr()
    assert kernels.pack_query(q[:, :7], 1).data_ptr() != q.data_ptr()
    assert kernels.pack_query(q[:, :4], 1).is_contiguous()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernels.pack_query(torch.ones(2, 6, 8), 4), "kv_heads must divide the heads"),
        (lambda: kernels.pack_query(torch.ones(2, 6, 8), 0), "kv_heads must be an int from 1"),
        (lambda: kernels.pack_query(torch.ones(2, 6, 8).double(), 2), "32, 16 or 8 bits, got torch.float64"),
        (lambda: kernels.pack_query(torch.ones(6, 8), 2), r"q must have shape \[tokens, heads, head_dim\]"),
        (lambda: kernels.unpack_query(torch.ones(2, 5, 3, 1, 128), 8, 128), r"must have shape \[2, 5, 4, 1, 128\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
