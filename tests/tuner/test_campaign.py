from importlib import resources

import pytest

from kernelpick.core import InputError
from kernelpick.core.hardware.target import CPU
from kernelpick.core.snapshot.document import shipped
from kernelpick.tuner.campaign.definition import MAX_SIZES, MAX_WORKLOADS, Campaign, Workload, parse_duration
from kernelpick.tuner.campaign.limits import MAX_BYTES
from kernelpick.tuner.campaign.plan import plan_families
from kernelpick.tuner.campaign.spelling import respelled
from tests.support.toy import TOY

GOOD = """\
name: kimi-k3-router
budget: 5m
workloads:
  - op: router_projection
    shape: {hidden: 7168, experts: 896}
    tokens: [1, 8, 16]
"""
OPS = shipped().ops | {"toy": TOY}


@pytest.fixture
def read(tmp_path):
    def from_text(text):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return Campaign.from_file(path)

    return from_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "windows-1252"])
def test_a_file_and_python_give_the_same_campaign(read, encoding):
    workload = Workload(op="router_projection", shape={"hidden": 7168, "experts": 896}, tokens=(1, 8, 16))
    campaign = read(GOOD.replace("\n", "\r\n").replace("kimi-k3-router", "café €").encode(encoding))
    assert campaign == Campaign(name="café €", budget=300, workloads=[workload])
    [plan] = plan_families(campaign, OPS, CPU)
    assert (plan.sizes, plan.family["dtype"]) == ([1, 8, 16], "bf16")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("budget: 5m", "BUDGET: 5M\nWarm-Start: 'TRUE'\nSampler: Surrogate\nseed: '0'"),
        ("tokens", "Tokens"),
        ("[1, 8, 16]", "1, 8, 16"),
        ("[1, 8, 16]", "[1; 8; 16]"),
        ("[1, 8, 16]", "['1', 8 16]\n    weight: 1e0"),
        (" ", "\xa0"),
        ("\n", "\n\n"),
        ("\n", "\r"),
        ("\n", "\t\n\t\t\n"),
        ("[1, 8, 16]", "1; 8; 16;"),
        ("name", "# A title\n---\nname"),
    ],
)
def test_a_file_as_people_type_it_gives_the_same_campaign(read, old, new):
    assert read(GOOD.replace(old, new)) == read(GOOD)


def test_commas_without_spaces_part_numbers(read):
    assert read(GOOD.replace("[1, 8, 16]", "[1,64,128,256]")).workloads[0].tokens == [1, 64, 128, 256]


def test_a_workload_takes_the_spelling_of_its_op():
    shape = {"Model_Dim": "64", "inter_dim": 64, "EXPERTS": 8, "top_k": 2, "layout": ["Plain"], "deterministic": "TRUE"}
    typed = Workload(op="MoE_Stage2", shape=shape, tokens=1, variants=["Software"], space={"Combine": "REDUCE"})
    shape = {"model_dim": 64, "inter_dim": 64, "experts": 8, "top_k": 2, "layout": ["plain"], "deterministic": True}
    clean = Workload(op="moe_stage2", shape=shape, tokens=1, variants=["software"], space={"combine": "reduce"})
    assert respelled(typed, OPS) == clean == respelled(clean, OPS)
    with pytest.raises(InputError, match="'n' is given twice"):
        respelled(Workload(op="gemm", shape={"n": 1, "N": 2}, tokens=1), OPS)
    with pytest.raises(InputError, match="unknown op 'Toy'"):
        respelled(Workload(op="Toy", tokens=1), OPS | {"TOY": TOY})


def test_the_shipped_campaigns_plan_by_name():
    names = [file.name for file in resources.files("kernelpick.configs").joinpath("campaigns").iterdir()]
    assert "quickstart.yaml" in names
    for name in names:
        assert plan_families(Campaign.from_file(name.removesuffix(".yaml")), shipped().ops, CPU)


def test_workloads_of_one_family_are_merged(read):
    campaign = read("""
        workloads:
          - &first {op: toy, shape: {hidden: 1_024}, tokens: [8, 1], weight: [2, 3], space: {block: 64}}
          - {<<: *first, shape: {hidden: 1024, dtype: bf16}, tokens: 8, weight: 5}
          - {<<: *first, shape: {hidden: 1024, fused: true}}
    """)
    merged, fused = plan_families(campaign, OPS, CPU)
    assert (campaign.name, merged.weights, merged.narrowed) == ("mine", {1: 3, 8: 7}, {"block": [64]})
    assert fused.family["fused"] is True


@pytest.mark.parametrize(
    ("value", "seconds"), [(90, 90), ("90", 90), ("1.5m", 90), ("1h30m", 5400), ("1 min 30 s", 90), ("250ms", 0.25)]
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize("value", [0, -1, "-5m", "", "5 moons", "1h30", "721h", True, None, float("nan"), 10**400])
def test_bad_durations(value):
    with pytest.raises(InputError, match="write it as 90s"):
        parse_duration(value)


TOKENS = "tokens: [1, 8, 16]"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("budget", "budjet", "unknown key 'budjet'. Did you mean 'budget'?"),
        ("workloads", "workload", "Did you mean 'workloads'?"),
        ("tokens", "token", "workloads[0].token: unknown key 'token'. Did you mean 'tokens'?"),
        ("budget", "2", "the key 2 is not a name"),
        ("budget", "null", "the key None is not a name"),
        ("router_projection", "router_projecton", "workloads[0]: unknown op 'router_projecton'. Did you mean"),
        ("hidden", "hiden", "field 'hiden'. Did you mean 'hidden'?"),
        (", experts: 896", "", "needs the field experts"),
        ("7168", "-7168", "hidden must be a whole number from 1"),
        ("7168", "'7k'", "got '7k'"),
        ("7168", "7,168", "line 5: bad YAML: '7,168' is ambiguous; write 7168"),
        ("budget: 5m", "budget: 5m\nBudget: 1m", "'budget' is given twice"),
        ("name", "My campaign\n\nname", "line 1: bad YAML: 'My campaign' is not `key: value`. Put # before a title"),
        ("name", "```yaml\nname", "line 1: bad YAML: '```yaml' is not `key: value`"),
        ("7168", "7168.0", "got 7168.0"),
        ("896", "896, dtype: int3", "got 'int3'"),
        ("896", "896, tokens: 1", "tokens does not go in shape"),
        ("5m", "soon", "budget: 'soon' is not a duration"),
        ("5m", "5m\nsampler: best", "'random'"),
        (TOKENS, "", "workloads[0].tokens is missing"),
        (TOKENS, "tokens: []", "at least 1 item"),
        (TOKENS, "tokens: [1, 0]", "tokens[1]: Input should be greater than or equal to 1, got 0"),
        (TOKENS, "tokens: [true]", "got True"),
        (TOKENS, "tokens: 1, 8k", "got '1, 8k'"),
        (TOKENS, "tokens: 16,384", "tokens: '16,384' is ambiguous"),
        (TOKENS, "tokens: [1, 16 384]", "tokens: '16 384' is ambiguous"),
        (TOKENS, "tokens: [1, 16,384]", "line 6: bad YAML: '16,384' is ambiguous; write 16384, or 16, 384"),
        (TOKENS, "tokens: [1, 16\u202f384]", "is ambiguous"),
        (TOKENS, "tokens: [512,8,192]", "'8,192' is ambiguous; write 8192, or 8, 192"),
        (TOKENS, "tokens: [1, 16.384]", "got 16.384"),
        (TOKENS, "tokens: [1,024]", "line 6: bad YAML: '024' is ambiguous"),
        (TOKENS, f"{TOKENS}\n    weight: [1, 2]", "2 weights for 3 token counts"),
        (TOKENS, f"{TOKENS}\n    variants: [fastest]", "variant 'fastest'"),
        (TOKENS, f"{TOKENS}\n    space: {{blok: [1]}}", "unknown parameter 'blok'"),
        (TOKENS, f"{TOKENS}\n  - {{op: toy, tokens: 1, space: {{block: [3]}}}}", "offer 3. Valid: 64, 128, 256"),
        (TOKENS, f"{TOKENS}\n  - gemm", "workloads[1] must be a mapping with op, shape and tokens, got 'gemm'"),
        (TOKENS, f"{TOKENS}\n    {TOKENS}", "line 7: bad YAML: 'tokens' is given twice"),
        ("16]", "16", "bad YAML"),
        ("    shape", "\tshape", "line 5: bad YAML"),
        ("    shape", "\tshape", "Indent with spaces, not tabs"),
        ("5m", "*absent", "undefined alias"),
        ("5m", "!!python/name:os.getcwd ''", "line 2: bad YAML"),
        ("5m", "!!int [5]", "line 2: bad YAML"),
        ("5m", "!!set [5]", "line 2: bad YAML"),
        ("5m", "&loop [*loop]", "is not a duration"),
        ("5m", "5m\n---", "single document"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(read, old, new, message):
    with pytest.raises(InputError) as refusal:
        plan_families(read(GOOD.replace(old, new)), OPS, CPU)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold a mapping"),
        ("- 1", "must hold a mapping"),
        (b"\x80\x81\x00", "holds zero bytes"),
        ("#" * (MAX_BYTES + 1), "1 MiB limit"),
        ("[" * 50, "16 levels"),
        (ALIASES, "100000 values"),
        (f"a: &a '{'1;' * 9000}'\nb: &b [{'*a, ' * 20}]\nc: [{'*b, ' * 20}]", "aliases expand to over 2 MiB"),
        (GOOD.replace("[1, 8, 16]", str([*range(1, MAX_SIZES + 2)])), "at most 256"),
        (f"workloads: [&w {{op: toy, tokens: 1}}{', *w' * MAX_WORKLOADS}]", "at most 1000"),
    ],
    ids=["empty", "list", "binary", "large", "deep", "aliases", "aliased text", "sizes", "workloads"],
)
def test_a_file_beyond_the_limits_is_refused_briefly(read, text, message):
    with pytest.raises(InputError, match=rf"mine\.yaml.*{message}") as refusal:
        read(text)
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize("name", ["absent.yaml", "."])
def test_an_unreadable_file_lists_the_shipped_campaigns(tmp_path, name):
    with pytest.raises(InputError, match=r"cannot read the campaign .*quickstart"):
        Campaign.from_file(tmp_path / name)
