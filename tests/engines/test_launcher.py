"""A function with tunable keywords as an op."""

import functools
import weakref

import pytest
import torch

from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import Candidate, Values
from kernelpick.engines import launcher
from kernelpick.kernels import Inputs
from kernelpick.kernels.runtime import dispatch, hardware
from kernelpick.tuner.child.check import Case

SHAPE = Values(tokens=3, context=64)
ran = []


def row_sums(x, out=None, *, splits=1):
    """Sums in parts, and then the parts. Three splits are planted to leave out the last column."""
    ran.append(splits)
    parts = torch.empty(splits, len(x))
    for split, chunk in enumerate(x[:, : -1 if splits == 3 else None].chunk(splits, 1)):
        parts[split] = chunk.sum(1)
    if out is None:
        return parts.sum(0)
    torch.sum(parts, 0, out=out)
    return None


def inputs(shape, new):
    return {"x": new.normal((shape["tokens"], shape["context"]), torch.float32)}


def in_place(shape, new):
    return inputs(shape, new) | {"out": new.output((shape["tokens"],), torch.float32)}


def op_of(space=None, **options):
    usual = {"shape": lambda x, out: {"tokens": len(x), "context": x.shape[1]}, "inputs": inputs, "examples": [SHAPE]}
    return launcher(space or {"splits": [2, 3, 4, 100]}, **usual | options)(row_sums)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reference": lambda x, out: x.double().sum(1)},
        {"inputs": in_place},
        {"inputs": in_place, "reference": lambda x, out: {"out": x.double().sum(1)}},
    ],
)
def test_a_wrong_result_and_a_part_that_is_never_written_fail_the_check(options):
    op = op_of(**options)
    ((name, run),), case = op.runs.items(), Case(op, SHAPE, "cpu", 0)
    assert name == ("against_reference" if "reference" in options else "against_default")
    problems = {splits: case.check(functools.partial(run, Values(splits=splits))).problem for splits in (2, 3, 100)}
    assert problems[2] is None and "is off by" in problems[3] and "never written" in problems[100]


def test_a_reference_gives_none_for_scratch():
    def doubled(x, out, *, splits=1):
        out.copy_(x.mul_(2).sum(1))

    def problem(**scratch):
        options = {"inputs": in_place, "reference": lambda x, out: {"out": 2 * x.sum(1), **scratch}}
        op = launcher({"splits": [2]}, shape=dict, examples=[SHAPE], **options)(doubled)
        return Case(op, SHAPE, "cpu", 0).check(functools.partial(op.runs["against_reference"], Values())).problem

    assert problem() == "x is an input, and was changed" and problem(x=None) is None


def after_three_timed_calls(function, inputs):
    op = launcher({"splits": [2]}, shape=dict, inputs=inputs, examples=[SHAPE])(function)
    given = op.inputs(SHAPE, Inputs("cpu"))
    for _ in range(3):
        op.runs["against_default"].repeatable(Values(splits=2), *given.values())
    return given


def test_what_a_second_call_would_change_again_is_put_back_before_each_timed_call():
    found_blank = []

    def advance(x, offset, total, out, *, splits=1):
        found_blank.append(bool(out.isnan().all()))
        out.copy_(x[:, int(offset)])
        total += out
        offset += 100

    def state(shape, new):
        return in_place(shape, new) | {"offset": torch.tensor([5]), "total": torch.ones(3)}

    given = after_three_timed_calls(advance, state)
    assert given["offset"] == 105 and given["total"].equal(1 + given["x"][:, 5])
    assert found_blank[-3:] == [True, False, False]


def test_state_inside_a_tuple_is_put_back_too():
    found = []

    def advance(x, state, *, splits=1):
        offset, total = state
        found.append((int(offset), float(total)))
        total += 1
        offset += 100

    after_three_timed_calls(advance, lambda *_: {"x": torch.ones(3), "state": (torch.tensor(5), torch.tensor(0.0))})
    assert {offset for offset, _ in found} == {5} and found[-3:] == [(5, 0.0)] * 3


@pytest.mark.parametrize("reference", [None, lambda rows, first, size: {"rows": rows + first}])
def test_views_keep_their_strides_and_the_memory_that_they_share(reference):
    """A kernel that is given strides as numbers would reach beyond a dense copy."""
    layouts = set()

    def add_first(rows, first, size, *, splits=1):
        layouts.add((rows.stride(), first.data_ptr() == rows.data_ptr(), size.numel()))
        rows += first.clone() * (2 if splits == 3 else 1)

    def views(shape, new):
        rows = new.empty((3, 64), torch.float32)[:, :8].copy_(new.normal((3, 8), torch.float32))
        return {"rows": rows, "first": rows[0], "size": rows.shape}

    op = launcher({"splits": [2, 3]}, shape=dict, inputs=views, examples=[SHAPE], reference=reference)(add_first)
    (run,), case = op.runs.values(), Case(op, SHAPE, "cpu", 0)
    right, wrong = (case.check(functools.partial(run, Values(splits=splits))).problem for splits in (2, 3))
    assert layouts == {((64, 1), True, 24)}
    assert right is None and "rows is off by" in wrong


def test_a_call_keeps_no_tensor_of_a_tuple_alive():
    def total(x, pair, *, splits=1):
        return x + sum(pair)

    op = launcher({"splits": [2]}, shape=lambda x, pair: SHAPE, inputs=inputs, examples=[SHAPE])(total)
    held = weakref.ref(part := torch.ones(3))
    assert op(torch.ones(3), (part, part)).tolist() == [3] * 3
    del part
    assert held() is None


def test_a_call_gets_its_buckets_winner_or_the_nearest():
    op = op_of(buckets={"context": [64, 1024, 16384]})
    source, toolchain = op.spec.variants["against_default"].source, hardware.toolchain_for(CPU)
    promotions = [
        Promotion(
            Subject(op.name, Values(context=context), CPU, toolchain),
            [Winner(1, 8, Candidate("against_default", Values(splits=splits)), source, {3: 1.0})],
        )
        for context, splits in ((64, 2), (16384, 4))
    ]
    ran.clear()
    op(torch.ones(3, 64))
    dispatch.use_snapshot(Snapshot([op.spec], promotions))
    for context in (8, 64, 100, 1024, 1025, 20000):
        assert op(torch.ones(3, context)).tolist() == [context] * 3
    assert op(torch.ones(3, 8), out := torch.empty(3), splits=1) is None and out.tolist() == [8] * 3
    assert ran == [1, 2, 2, 2, 2, 4, 4, 1]
    matches = [dispatch.choice_for(op, -1, {"tokens": 3, "context": size}).match for size in (8, 64, 100, 20000)]
    assert matches == ["range", "exact", "near", "near"]


def test_its_source_follows_the_function_and_its_reference():
    sources = [
        next(iter(op.spec.variants.values())).source.split(".")
        for op in (op_of(), op_of(inputs=in_place), op_of({"splits": [8]}))
    ]
    assert sources[0] == sources[2] and sources[0][0] == sources[1][0] and sources[0][1] != sources[1][1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {"split": [2]}}, "keyword with a default 'split'"),
        ({"cold": ["y"]}, "argument 'y'"),
        ({"examples": SHAPE}, "a list of shapes"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        op_of(**options)
