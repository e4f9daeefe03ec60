"""What users wrote and stored with release 0.1.0 goes on working."""

import gzip
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kernelpick import kernels
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.values import Values
from kernelpick.kernels.ops import gemm
from kernelpick.kernels.runtime import dispatch, hardware
from kernelpick.resolver import Resolver
from kernelpick.store import Store
from tests.released import ops
from tests.released.surface import surface
from tests.support.harness import ROOT
from tests.support.in_process import run, run_json

RELEASED = ROOT / "tests" / "released"
DIGEST = "929c8c971b5bcb9f29a2143bfd2461c52fac5433cdc1b89df266ac1f3d075c3e"
ASKED = {
    "twice": {"target": "cpu", "tokens": 8, "width": 64},
    "triton.negate": {"target": "cpu", "tokens": 32},
    "gemm": {"target": "cpu", "tokens": 2, "n": 16, "k": 32},
    "aiter.a8w8_blockscale_gemm": {"target": "gfx950", "tokens": 16, "N": 512, "K": 64},
}
LATENCIES_US = [27.75, 4407.2, 10.59, 4.5]


@pytest.fixture
def stored(tmp_path):
    for file in RELEASED.glob("*.gz"):
        (tmp_path / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    return tmp_path


def latencies_us(snapshot):
    resolver = Resolver(pin=snapshot)
    assert resolver.resolve("twice", **ASKED["twice"] | {"width": 128}).match == "default"  # It was rolled back.
    return pytest.approx([resolver.resolve(op, **asked).latency_us for op, asked in ASKED.items()], abs=0.006)


def test_every_name_argument_flag_and_route_is_still_there():
    present = surface()
    for name, parameters in json.loads((RELEASED / "surface.json").read_text()).items():
        assert name in present
        for parameter, (place, default) in parameters.items():
            assert parameter in present[name], name
            assert place in (None, present[name][parameter][0]), (name, parameter)
            assert default in (None, present[name][parameter][1]), (name, parameter)
        required = {parameter for parameter, (_, default) in present[name].items() if default is None}
        assert required <= parameters.keys(), name


def test_the_snapshot_opens_unchanged(stored):
    snapshot = Snapshot.from_file(stored / "snapshot.json")
    assert latencies_us(snapshot) == LATENCIES_US
    assert Snapshot(snapshot.ops.values(), snapshot.promotions, snapshot.compiled).digest == DIGEST


def test_the_database_opens_whole_and_its_rollback_can_be_undone(stored):
    with Store(stored / "results.db") as store:
        assert store.live_digest() == DIGEST
        assert latencies_us(store.live_snapshot()) == LATENCIES_US
        assert latencies_us(store.publish("an upgrade")) == LATENCIES_US
        assert [campaign["name"] for campaign in store.campaigns()] == ["second", "first"]
        assert store.export_bundle()[1]["trials"] == 36
    run("snapshot", "rollback", "5fb9fef92f7a", "--db", stored / "results.db")
    asked = "resolve", "twice", "--target", "cpu", "tokens=1", "width=128", "--db", stored / "results.db"
    assert run_json(*asked)["match"] == "exact"


def test_the_bundle_imports_whole(stored, db):
    assert run_json("import", stored / "bundle.json", "--db", db)["rejected"] == 0
    with Store(db) as store:
        assert latencies_us(store.live_snapshot()) == LATENCIES_US
        assert store.export_bundle()[1]["trials"] == 36


def test_stored_winners_are_current_until_their_source_changes(stored, monkeypatch):
    snapshot = Snapshot.from_file(stored / "snapshot.json")
    monkeypatch.setattr(hardware, "toolchain_for", lambda target: Values(torch="2.13.0"))
    kernels.use_resolver(Resolver(pin=snapshot, strict=True))
    assert dispatch.choice_for(ops.TWICE, -1, {"tokens": 8, "width": 64}).match == "exact"
    ops.negated[(1,)](torch.ones(32), torch.empty(32), 32)
    assert ops.negated.choice.match == "exact"
    assert gemm.OP.spec.is_current("aiter", snapshot.ops["gemm"].variants["aiter"].source)
    monkeypatch.setattr(ops, "FACTOR", 3)
    assert "source has changed" in dispatch.choice_for(replace(ops.TWICE), -1, {"tokens": 8, "width": 64}).reason


def test_the_released_resolver_reads_what_is_published_now(stored):
    command = ["git", "archive", "--prefix=kernelpick/", "21ca0cd", "core", "resolver", "configs"]
    if (archive := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=stored, check=True)
    with Store(stored / "results.db") as store:
        store.begin_campaign({"name": "third"}, "cpu", {}, [ops.TWICE.spec, ops.launch.spec])
        (stored / "now.json").write_text(store.publish("an upgrade").to_json())
    script = f"""
import kernelpick.resolver
assert kernelpick.resolver.__file__.startswith({str(stored)!r})
resolver = kernelpick.resolver.Resolver("now.json")
print([resolver.resolve(op, **asked).latency_us for op, asked in {ASKED!r}.items()])
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=stored, stdout=subprocess.PIPE, check=True).stdout
    assert json.loads(printed) == pytest.approx(LATENCIES_US, abs=0.006)
