import decimal

import pytest
import torch

from kernelpick import kernels
from kernelpick.core import InputError
from kernelpick.kernels.ops.gdn_decode import OP
from tests.support.harness import golden
from tests.support.kernel_checks import (
    assert_matches_reference,
    assert_near,
    every_variant,
    replayed,
    sample_candidates,
    target_for,
)

SMALL = {"tokens": 4, "key_heads": 1, "value_heads": 2, "key_dim": 32, "value_dim": 16}
OPERANDS = ("query", "key", "value", "a", "b", "dt_bias", "a_log")


def arguments(device, **shape):
    """The function's arguments by name, but for the indices. q, k, v, a and b are views of one tensor."""
    made = OP.inputs(OP.spec.shape(SMALL | shape), kernels.Inputs(device))
    given = {name.replace("a_log", "A_log"): made[name] for name in (*OPERANDS, "state", "out")}
    return given | {"use_qk_l2norm": True, "indices": None}


def decoded(given, **changes):
    """The state and the output, from a call on copies of them."""
    given = given | changes
    slots = {name: torch.tensor(value, dtype=torch.int32) for name, value in given.items() if isinstance(value, list)}
    given |= {name: value.to(given["out"].device) for name, value in slots.items()}
    given |= {"state": given["state"].clone(), "out": torch.full_like(given["out"], 7)}
    assert kernels.gdn_decode(**given) is None
    return given["state"], given["out"]


@pytest.mark.interpreted
@pytest.mark.parametrize(("number", "shuffled"), [(0, False), (1, False), (2, False), (1, True), (2, True)])
def test_golden_vectors(device, number, shuffled):
    v = golden(f"gdn_decode_{number}", device)

    def call():
        state = v["state_in"].mT.contiguous() if shuffled else v["state_in"].clone()
        out, operands = torch.full_like(v["v"], 7), (v[name] for name in ("q", "k", "v", "a", "b", "dt_bias", "A_log"))
        reads, writes = v["read_indices"], v["write_indices"]
        kernels.gdn_decode(*operands, reads, state, out, bool(v["use_qk_l2norm"]), shuffled, None, None, writes)
        return state.mT if shuffled else state, out

    for what, (state, out) in every_variant(OP, device, call, each=2):
        assert_near(state, v["state_out"], 1e-6 if state.dtype == torch.float32 else 2**-7, what)
        assert_near(out[v["row_valid"]], v["out"][v["row_valid"]], torch.finfo(out.dtype).eps, what)
        assert (out[~v["row_valid"]] == 7).all(), what


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "shape",
    [
        {"tokens": 9, "key_heads": 1, "value_heads": 1, "key_dim": 48, "value_dim": 13, "steps": 3, "dtype": "fp16"},
        {**SMALL, "state_dtype": "bf16", "state_order": "kv"},
    ],
    ids=["awkward", "bf16-kv"],
)
def test_variants_with_skipped_and_moved_requests(device, shape):
    shape = OP.spec.shape(shape)
    for candidate in sample_candidates(OP, shape, target_for(device), 3):
        assert_matches_reference(OP, candidate, shape, device)


def test_split_slots_equal_a_copy_and_then_a_decode_in_place(device):
    given = arguments(device)
    reads, writes = [0, 0, 2, 5], [1, 4, 2, 6]  # Two requests share a read slot, and one stays in place.
    copied = given["state"].clone()
    copied[writes] = copied[reads]
    state, out = decoded(given, read_indices=reads, write_indices=writes)
    in_place = decoded(given, state=copied, indices=writes)
    assert torch.equal(state, in_place[0])
    assert torch.equal(out, in_place[1])
    assert [torch.equal(state[slot], given["state"][slot]) for slot in (0, 2, 3, 5)] == [True, False, True, True]
    assert torch.equal(decoded(given, indices=writes, read_indices=reads)[0], state)


def test_strided_equals_contiguous(device):
    given = arguments(device, steps=2) | {"indices": [3, 1, 0, 6]}
    assert not given["query"].is_contiguous()
    packed = {name: given[name].contiguous() for name in OPERANDS[:5]}
    for changes in (packed, {name: given[name].mT.contiguous().mT for name in ("value", "a", "b")}):
        for ours, theirs in zip(decoded(given), decoded(given, **changes), strict=True):
            assert_near(ours, theirs, 0 if changes is packed else 2**-8)


@pytest.mark.interpreted
@pytest.mark.parametrize("slots", [[-1, 7, 2**31 - 1, -5], [-1, 7, 3, 8]])
def test_indices_outside_the_pool_touch_nothing(device, slots):
    given = arguments(device)

    def call():
        around = torch.ones(10, *given["state"].shape[1:], device=device)
        out, indices = torch.full_like(given["out"], 7), torch.tensor(slots, device=device)
        kernels.gdn_decode(**given | {"state": around[1:8], "out": out, "indices": indices})
        return around, out

    for what, (around, out) in every_variant(OP, device, call):
        assert (around != 1).flatten(1).any(1).nonzero().flatten().tolist() == ([4] if 3 in slots else []), what
        assert (out != 7).flatten(1).any(1).tolist() == [slot == 3 for slot in slots], what


# Each is A_log, a and dt_bias.
OVERFLOWING = [
    (-1, 0.5, 0.25),
    (96, -160, 0),
    (96, -96, 0.5),
    (200, -100, -101),
    (89, 0, 0),
    (5, -4.5, 0),
    (-110, 90, 0),
]


def extreme_decays(device, gates):
    """A call that gives each head's decay, as what is left of a state of ones, and the decays in 200 digits."""
    given = arguments(device, tokens=1, value_heads=len(gates), value_dim=32)
    a_log, a, dt_bias = torch.tensor(gates, device=device).bfloat16().T
    given |= {"A_log": a_log.float(), "a": a[None, None], "dt_bias": dt_bias, "b": torch.full_like(given["b"], -200)}
    wanted = []
    with decimal.localcontext(prec=200, traps=[]):
        for rate, *terms in zip(*(map(decimal.Decimal, t.tolist()) for t in (a_log, a, dt_bias)), strict=True):
            x = sum(terms)
            log_softplus = x if x < -300 else (x if x > 300 else (1 + x.exp()).ln()).ln()
            wanted.append(float((-(rate + log_softplus).exp()).exp()))
    return lambda: decoded(given, state=torch.ones_like(given["state"]), indices=[0])[0][0, :, 0, 0].tolist(), wanted


@pytest.mark.interpreted
def test_the_decay_is_right_for_any_finite_gates(device):
    largest = [(3e38, -3e38, 0), (3e38, -3e38, -3e38), (-89, 3e38, 3e38), (-3e38, 3e38, 3e38), (3e38, 3e38, 3e38)]
    call, wanted = extreme_decays(device, OVERFLOWING + largest)
    assert sum(0.01 < decay < 0.99 for decay in wanted) == 6
    for what, decays in every_variant(OP, device, call):
        assert decays == pytest.approx(wanted, abs=2e-5), what


def test_the_pool_may_shrink_between_calls(device):
    given = arguments(device) | {"indices": [6, 5, 0, 1]}
    assert (decoded(given)[1] != 7).flatten(1).any(1).all()
    assert (decoded(given, state=given["state"][:6])[1][0] == 7).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.ones(4, 1, 1, 64).bfloat16()[..., ::2]}, "query must have a last stride of 1"),
        ({"key": torch.ones(4, 1, 1, 64).bfloat16()[..., ::2]}, "key must have a last stride of 1"),
        ({"key": torch.ones(4, 1, 1, 32).half()}, "key must be torch.bfloat16"),
        ({"need_shuffle_state": True}, r"state must have shape \[slots, 2, 32, 16\]"),
        ({"state": torch.ones(7, 2, 16, 32).half()}, "state must be torch.float32 or torch.bfloat16"),
        ({"out": torch.ones(4, 1, 2, 32).bfloat16()[..., ::2]}, "out must be contiguous"),
        ({"indices": None}, "indices must be a torch.Tensor, got NoneType"),
        ({"write_indices": torch.zeros(3).int()}, r"write_indices must have shape \[4\]"),
        ({"stream": 0}, "stream must be a torch.cuda.Stream"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        kernels.gdn_decode(**arguments("cpu") | {"indices": torch.arange(4)} | change)


@pytest.mark.gpu
def test_a_pool_past_32_bit_offsets_on_another_stream_and_in_a_graph():
    given = arguments("cuda", tokens=2, key_heads=16, value_heads=32, key_dim=128, value_dim=128, state_dtype="bf16")
    wanted, wanted_out = decoded(given, read_indices=[0, 1], write_indices=[2, 1])
    pool = given["state"].new_zeros(4200, 32, 128, 128)
    assert pool[:4196].numel() > 2**31
    reads, writes = (torch.tensor(slots, dtype=torch.int32, device="cuda") for slots in ([-1, -1], [4198, 4197]))
    call = given | {"state": pool, "read_indices": reads, "write_indices": writes}
    _, replay = replayed(lambda: kernels.gdn_decode(**call))
    reads.copy_(torch.tensor([4196, 4197]))
    for run in (replay, lambda: kernels.gdn_decode(**call, stream=torch.cuda.Stream())):
        pool[4196:] = given["state"]
        torch.cuda.synchronize()
        run()
        torch.cuda.synchronize()
        assert torch.equal(pool[4196:], wanted)
        assert torch.equal(given["out"], wanted_out)
        assert not pool[:4196].any()
