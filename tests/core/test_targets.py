from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelpick.core import InputError
from kernelpick.core.hardware.identity import identify, last_level_cache_bytes
from kernelpick.core.hardware.target import PRODUCTS, parse_target
from kernelpick.core.hardware.toolchain import differences, parse_toolchain
from kernelpick.core.hardware.visibility import CUDA, HIP, ROCR, entries, pinned
from kernelpick.kernels.runtime.hardware import read_properties

MIB, GIB = 2**20, 2**30
MI300X_BYTES, MI325X_BYTES, MI355X_BYTES = 196592 * MIB, 274542362624, 309220868096
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("text", "name", "arch", "units"),
    [
        ("gfx950", "gfx950", "gfx950", 256),
        (" GFX942:80 ", "gfx942:80", "gfx942", 80),
        ("gfx942:sramecc+:xnack-", "gfx942", "gfx942", 304),
        ("gfx942:sramecc+:xnack-:38", "gfx942:38", "gfx942", 38),
        ("gfx1151", "gfx1151", "gfx1151", 0),
        ("mi300x:304", "mi300x", "gfx942", 304),
        ("mi300x:38", "mi300x:38", "gfx942", 38),
        ("AMD Instinct Mi325X VF", "mi325x", "gfx942", 304),
        ("AMD_Instinct_MI355_OAM", "mi355x", "gfx950", 256),
        ("NVIDIA H100 80GB HBM3", "h100", "sm_90", 132),
        ("sm90a", "sm_90", "sm_90", 132),
        ("cpu", "cpu", "cpu", 0),
    ],
)
def test_spellings(text, name, arch, units):
    target = parse_target(text)
    assert (target.name, target.arch, target.facts["units"]) == (name, arch, units)


@pytest.mark.parametrize(
    "text", ["gfx", "gfx9500", "mi399x", "gfx942:0", "gfx942:-1", "gfx942:", "gfx942:٣", "h100:9999", "cpu:4", 950]
)
def test_a_bad_target_is_named_beside_the_valid_ones(text):
    with pytest.raises(InputError, match=r"Valid: .*mi300x.*gfx950") as refusal:
        parse_target(text)
    assert repr(text) in str(refusal.value)


def test_facts():
    facts = [parse_target(name).facts for name in ("mi300x", "mi355x", "h100", "gfx1201")]
    assert [(f["backend"], f["wave_size"], f["lds_bytes"] >> 10) for f in facts] == [
        ("hip", 64, 64), ("hip", 64, 160), ("cuda", 32, 227), ("hip", 32, 64),
    ]  # fmt: skip


heads = st.sampled_from([*PRODUCTS, "gfx950", "gfx90a", "SM_90", "sm100", "cpu", "AMD Instinct MI300A", "gfx"])
tails = st.lists(st.sampled_from([":", ":38", ":304", ":007", ":xnack-", ":sramecc+", " VF", "a"]), max_size=3)


@seeded
@given(st.text(max_size=12) | st.builds(lambda head, tail: head + "".join(tail), heads, tails))
def test_any_text_is_refused_or_names_a_target_that_reads_back(text):
    try:
        target = parse_target(text)
    except InputError as error:
        assert "Valid:" in str(error)
    else:
        assert parse_target(target.name) == target


@pytest.fixture
def amd(tmp_path):
    """A device as ROCm's torch reports it. With `chip`, sysfs can be read too."""

    def read(name, arch, units, memory, chip=None, **more):
        if chip:
            (tmp_path / "0000:c5:00.0").mkdir(exist_ok=True)
            (tmp_path / "0000:c5:00.0" / "device").write_text(f"0x{chip}\n")
            more |= {"pci_domain_id": 0, "pci_bus_id": 0xC5, "pci_device_id": 0}
        reported = SimpleNamespace(
            name=name, gcnArchName=f"{arch}:sramecc+:xnack-", major=9, minor=4, multi_processor_count=units,
            total_memory=memory, L2_cache_size=4 * MIB, **more,
        )  # fmt: skip
        return read_properties(reported, True, tmp_path)

    return read


@pytest.mark.parametrize(
    ("arch", "units", "memory", "more", "expected"),
    [
        ("gfx942", 304, MI300X_BYTES, {}, "mi300x"),
        ("gfx942", 304, 205822885888, {"chip": "74b5"}, "mi300x"),
        ("gfx942", 304, MI325X_BYTES, {}, "mi325x"),
        ("gfx942", 80, 205822885888, {}, "mi308x"),
        ("gfx942", 228, int(125.7 * GIB), {}, "mi300a"),
        ("gfx942", 228, 96 * GIB, {"chip": "74a0"}, "mi300a"),
        ("gfx950", 256, MI355X_BYTES, {"chip": "75b3"}, "mi355x"),
        ("gfx950", 256, MI355X_BYTES, {"chip": "75a0", "clock_rate": 2400_000}, "mi350x"),
        ("gfx950", 256, MI355X_BYTES, {"clock_rate": 2400_000}, "mi355x"),
        ("gfx950", 256, MI355X_BYTES, {"clock_rate": 2200_000}, "mi350x"),
        ("gfx950", 128, MI355X_BYTES // 2, {"chip": "75b8", "clock_rate": 2200_000}, "mi350p"),
        ("gfx950", 128, MI355X_BYTES // 2, {"clock_rate": 2400_000}, "mi355x:128"),
        ("gfx942", 38, 25767706624, {"clock_rate": 1950_000}, "mi300x:38"),
        ("gfx942", 38, MI300X_BYTES, {"chip": "74a1"}, "mi300x:38"),
        ("gfx942", 152, MI325X_BYTES // 2, {}, "mi325x:152"),
        ("gfx942", 20, 48 * GIB, {}, "mi308x:20"),
        ("gfx950", 32, MI355X_BYTES // 8, {"chip": "75a3"}, "mi355x:32"),
        ("gfx942", 304, MI300X_BYTES, {"pci_domain_id": 0, "pci_bus_id": 1, "pci_device_id": 0}, "mi300x"),
        ("gfx942", 120, 64 * GIB, {"chip": "74ff"}, "gfx942:120"),
        ("gfx90a", 104, 64 * GIB, {}, "gfx90a:104"),
        ("gfx1151", 20, 96 * GIB, {}, "gfx1151:20"),
    ],
)
def test_identity_comes_from_properties_whatever_the_name(amd, arch, units, memory, more, expected):
    for name in ("", "AMD Radeon Graphics", "AMD Instinct MI300X VF", "AMD Instinct MI308X OAM", "AMD Instinct MI355X"):
        device = amd(name, arch, units, memory, **more)
        assert identify(device) == parse_target(expected)
        assert last_level_cache_bytes(device) >= 256 * MIB


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("AMD Instinct MI355X VF", "mi355x"),
        ("AMD Instinct MI350 OAM", "mi350x"),
        ("AMD Instinct MI300X", "gfx950:256"),
        ("AMD Radeon Graphics", "gfx950:256"),
        ("", "gfx950:256"),
    ],
)
def test_the_name_only_breaks_a_tie(amd, name, expected):
    assert identify(amd(name, "gfx950", 256, MI355X_BYTES)).name == expected


def test_an_mi350p_is_not_taken_for_half_an_mi350x(amd):
    names = {"AMD Instinct MI350P": "mi350p", "AMD Instinct MI350X": "mi350x:128", "": "gfx950:128"}
    for name, expected in names.items():
        assert identify(amd(name, "gfx950", 128, MI355X_BYTES // 2, clock_rate=2200_000)).name == expected


@pytest.mark.parametrize(
    ("name", "major", "units", "memory_mib", "l2_mib", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 9, 132, 81090, 50, "h100"),
        ("", 9, 132, 143156, 60, "h200"),
        ("NVIDIA H100 PCIe", 9, 114, 81090, 50, "sm_90:114"),
        ("NVIDIA H100 NVL", 9, 132, 95330, 60, "sm_90:132"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9, 16, 9984, 6, "sm_90:16"),
        ("NVIDIA B200", 10, 148, 182632, 126, "sm_100:148"),
    ],
)
def test_nvidia(tmp_path, name, major, units, memory_mib, l2_mib, expected):
    reported = SimpleNamespace(
        name=name, gcnArchName=name, major=major, minor=0, multi_processor_count=units,
        total_memory=memory_mib * MIB, L2_cache_size=l2_mib * MIB,
    )  # fmt: skip
    device = read_properties(reported, False, tmp_path)
    assert identify(device) == parse_target(expected)
    assert last_level_cache_bytes(device) == l2_mib * MIB


@pytest.mark.parametrize(
    ("value", "listed"),
    [("", []), ("2, 0", ["2", "0"]), ("1,-1,2", ["1"]), ("1,1,2", ["1"]), ("GPU-f330dc,x,1", ["GPU-f330dc"])],
)
def test_a_list_ends_at_its_first_bad_entry(value, listed):
    assert entries(value) == listed


@pytest.mark.parametrize(
    ("environment", "is_hip", "changes"),
    [
        ({"PATH": "/bin"}, False, {CUDA: "1"}),
        ({CUDA: "5,3", HIP: "", ROCR: ""}, False, {CUDA: "3"}),
        ({CUDA: "5,3"}, True, {CUDA: "3", HIP: "3"}),
        ({HIP: "7,6", CUDA: "5,3"}, True, {CUDA: "6", HIP: "6"}),
        ({ROCR: "4,5"}, True, {CUDA: "1", HIP: "1"}),
        ({ROCR: "4,5,6", HIP: "0,2"}, True, {CUDA: "2", HIP: "2"}),
        ({ROCR: "4,5", HIP: "0,GPU-f330dc"}, True, {CUDA: "GPU-f330dc", HIP: "GPU-f330dc"}),
    ],
)
def test_pinning_the_second_visible_gpu(environment, is_hip, changes):
    assert pinned(environment, 1, is_hip) == environment | changes


@pytest.mark.parametrize(
    ("environment", "index", "message"),
    [
        ({HIP: "", CUDA: "0"}, 0, "HIP_VISIBLE_DEVICES='' leaves 0"),
        ({ROCR: "4"}, 1, "ROCR_VISIBLE_DEVICES='4' leaves 1"),
        ({ROCR: "4,5", HIP: "4,5"}, 0, "ROCR_VISIBLE_DEVICES='4,5' with HIP_VISIBLE_DEVICES='4,5' leaves 0"),
        ({HIP: "0,1"}, -1, "numbered from 0"),
    ],
)
def test_a_hidden_gpu_is_blamed_on_its_variable(environment, index, message):
    with pytest.raises(InputError, match=message):
        pinned(environment, index, True)


def test_toolchains_differ_only_in_parts_that_both_name():
    asked = parse_toolchain("Triton=3.6.0 rocm7.2, torch=2.11.0+rocm7.2,")
    assert asked == {"triton": "3.6.0+rocm7.2", "torch": "2.11.0"} == parse_toolchain(dict(asked))
    assert differences(asked, {"torch": "2.11.0", "rocm": "7.2"}) == []
    assert differences(asked, {"triton": "3.6.0"}) == ["measured with triton 3.6.0, not 3.6.0+rocm7.2"]


@pytest.mark.parametrize("toolchain", ["3.6.0", "tritn=3.6.0", "triton=", "triton=3.6,triton=3.7", 3.6])
def test_a_bad_toolchain_is_shown_how_to_be_written(toolchain):
    with pytest.raises(InputError, match=r"Write it as triton=3\.6\.0"):
        parse_toolchain(toolchain)
