import itertools
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelpick.core import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.spec.doubts import doubts
from kernelpick.core.spec.rules import MAX_LENGTH, Rule, parse_rule
from kernelpick.tuner import Campaign, Workload
from kernelpick.tuner.campaign.plan import plan_families
from tests.support.toy import ROWS, with_variant

SCOPE = {"hidden": 7168, "block_k": 512, "tokens": 3, "arch": "gfx950", "fused": True}
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("hidden % block_k == 0", True),
        ("hidden % (block_k * 3) == 0", False),
        ("1 <= tokens < 3", False),
        ("arch in ('gfx942', 'gfx950') and not tokens > 4", True),
        ("arch not in ['gfx950'] or not fused", False),
        ("cdiv(hidden, 1000) == 8 and min(tokens, 2) + max(-tokens, 1) == 3", True),
        ("  True\n", True),
    ],
)
def test_a_rule_means_what_it_says(text, holds):
    assert parse_rule(text).holds(SCOPE) is holds


@pytest.mark.parametrize("text", ["hidden % 0 == 0", "absent > 0", "arch > 3", "arch * 9999999999", "1 in tokens"])
def test_a_rule_that_cannot_be_worked_out_does_not_hold_and_is_reported_once(text, caplog):
    assert Rule(f"arch == 'gfx950' or {text}").holds(SCOPE) and not caplog.records
    assert not (rule := Rule(text)).holds(SCOPE)
    assert rule.objection(SCOPE).startswith("needs")
    (record,) = caplog.records
    assert f"the rule `{text}` cannot be worked out" in record.getMessage()


@pytest.mark.parametrize(
    ("text", "doubt"),
    [
        ("dtype == 'fp23'", "dtype is never 'fp23'"),
        ("hidden > 1 or not ('fp23' != dtype)", "dtype is never 'fp23'"),
        ("dtype not in ('bf16', 'e4m3')", "dtype is never 'e4m3'"),
        ("backend == 'rocm'", "backend is never 'rocm'"),
        ("arch in ['gfx942', 'mi300x']", "arch is never 'mi300x'"),
        ("fused == 'true'", "fused is never 'true'"),
        ("hidden == 0", "hidden is never 0"),
        ("block == '64'", "block is never '64'"),
        ("wave_size == '64'", "wave_size is never '64'"),
        ("dtype == 'bf16' and 'e4' in dtype and dtype in 'bf16 e4m3fn' and block != 32 and fused == True", None),
    ],
)
def test_a_comparison_with_a_value_that_cannot_be_is_reported(text, doubt, caplog):
    spec = with_variant(ROWS, search=text)
    assert [found.rpartition(": ")[2] for found in doubts(spec)] == [doubt] * bool(doubt)
    campaign = Campaign(name="toys", workloads=[Workload(op="toy", shape={"hidden": 64}, tokens=[1])])
    plan_families(campaign, {"toy": spec}, parse_target("h100"))
    assert caplog.messages == doubts(spec)


@pytest.mark.parametrize("target", ["mi355x", "mi300x", "gfx90a", "h100", "sm_80", "cpu"])
def test_the_built_in_rules_can_all_be_worked_out(target, caplog):
    target = parse_target(target)
    for spec in shipped().ops.values():
        assert not doubts(spec)
        for example, variant, tokens in itertools.product(spec.examples, spec.variants.values(), (0, 1, 4096)):
            shape, config = spec.shape({**example, "tokens": tokens}), variant.complete({}, target).config
            spec.baseline_at(shape, target)
            if tokens and not variant.objection(config, shape, target):
                Rule(variant.search).holds({**target.facts, **shape, **config})
    assert not caplog.messages


@pytest.mark.parametrize(
    "part",
    ["hidden / 2", "2 ** hidden", "1.5", "None", "arch.upper()", "arch[0]", "abs(tokens)", "min(1, 2, 3)", "f'{arch}'"],
)
def test_what_is_not_allowed_is_named(part):
    with pytest.raises(InputError, match="A rule may use") as refusal:
        parse_rule(f"tokens > 0 and {part} == 1")
    assert f"{part!r} is not allowed" in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an expression"),
        ("tokens = 1", "not an expression"),
        ("tokens\0", "not an expression"),
        ("(" * 400 + "1" + ")" * 400, "not an expression"),
        ("1" + "+1" * 400, "nested over 24 deep"),
        ("x" * (MAX_LENGTH + 1), "at most 1000 characters"),
        (True, "must be text"),
    ],
    ids=["empty", "statement", "null", "brackets", "deep", "long", "no text"],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Rule(text)


def test_an_objection_gives_the_first_failing_clause_and_its_values():
    rule = parse_rule("fused and cdiv(hidden, block_k) < 8 and tokens > 9")
    assert rule.objection(SCOPE) == "needs cdiv(hidden, block_k) < 8 (block_k=512, hidden=7168)"
    assert rule.names == {"fused", "hidden", "block_k", "tokens"}


def test_may_hold_judges_only_the_clauses_that_it_can():
    rule = parse_rule("hidden % 512 == 0 and tokens <= block_k")
    assert rule.may_hold({"hidden": 1024, "tokens": 10**9})
    assert not rule.may_hold({"hidden": 1000})


def test_a_rule_near_the_length_limit_can_be_split_and_pickled():
    rule = parse_rule(" and ".join(["tokens<9"] + ["hidden%2==0"] * 60))
    rest, sized = pickle.loads(pickle.dumps(rule.partition("tokens")))
    assert (rest.names, sized.names) == ({"hidden"}, {"tokens"})
    assert rest.holds(SCOPE) and sized.holds(SCOPE)


def joined(parts, *operators):
    return st.builds("({} {} {})".format, parts, st.sampled_from(operators), parts)


numbers = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "7", "-3", "64"]),
    lambda inner: (
        joined(inner, "+", "-", "*", "//", "%")
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max", "cdiv"]), inner, inner)
    ),
    max_leaves=4,
)
conditions = st.recursive(
    joined(numbers, "==", "!=", "<", "<=", ">", ">="),
    lambda inner: joined(inner, "and", "or") | inner.map("(not {})".format),
    max_leaves=4,
)


@seeded
@given(conditions, st.integers(-9, 99), st.integers(0, 2**40))
def test_rules_agree_with_python(text, a, b):
    scope = {"a": a, "b": b}
    try:
        expected = eval(text, {"cdiv": lambda n, d: n // d + (n % d != 0)}, scope)
    except ZeroDivisionError:
        expected = False
    rule = parse_rule(text)
    assert rule.holds(scope) == expected == (rule.objection(scope) is None)
    assert all(part.holds(scope) for part in rule.partition("a")) == expected
    assert rule.may_hold({"a": a}) or not expected


WORDS = ["tokens", "arch", "min", "1", "'é'", "not", "and", "in", "is", "if", "lambda", *"()[],.:+-*/%<=\n"]


@seeded
@given(st.text(max_size=20) | st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join))
def test_any_text_is_a_rule_or_a_clear_refusal(text):
    try:
        rule = Rule(text)
    except InputError as error:
        assert "A rule may use" in str(error)
    else:
        assert rule.holds(SCOPE) == (rule.objection(SCOPE) is None)
