# ruff: noqa: F811 - the fixtures are imported.
"""A history that release 0.1.0 wrote, and SIGKILL in the middle of whatever changes much at once."""

import subprocess
import sys

import pytest

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.values import canonical_json
from kernelpick.store import Store
from tests.support.engine_files import GEMM
from tests.support.harness import ROOT
from tests.support.postgres import any_db  # noqa: F401
from tests.support.released import released
from tests.support.rollout import block, tune
from tests.support.toy import TOY

# Publishes, unpublished work, and rollbacks in both directions. The first import is large enough to be cut today.
HISTORY = f"""
import random
from kernelpick.core.imported.rows import ImportedRow
from kernelpick.core.spec import OpSpec
from kernelpick.core.target import parse_target
from kernelpick.core.values import Candidate, Values
from kernelpick.core.winners import Promotion, Subject, Winner
from kernelpick.store import Store

dice, target, spec = random.Random(3), parse_target("mi355x"), OpSpec.from_dict(json.loads(sys.argv[2]))

def add_rows(widths):
    entries = ((16, Values(kernelId=dice.randrange(9))),)
    rows = [ImportedRow({GEMM!r}, Values(N=n, K=64), target, entries, latency_us=1 + dice.random()) for n in widths]
    store.import_bundles([], None, rows)

def promote():
    subject = Subject("toy", spec.family(dict(hidden=1024 * dice.randint(1, 3))), target, Values())
    winner = Winner(1, 8, Candidate("rows", Values(block=128)), "rows-1", {{8: 1 + dice.random()}})
    store.promote(store.begin_campaign(dict(name="toys"), "mi355x", {{}}, [spec]), Promotion(subject, [winner]), {{}})

with Store(sys.argv[1]) as store:
    add_rows(range(2, 150))
    for step in "pP ppP iP pP R pP iP p R R F pP pi".replace(" ", ""):
        if step in "RF":
            store.rollback(store.history()[-3].digest if step == "F" else None)
        else:
            dict(p=promote, i=lambda: add_rows([2, 3, 200 + dice.randrange(9)]), P=lambda: store.publish("old"))[step]()
    entries = store.history()
    print(json.dumps(dict(
        history=[[each.digest, each.kind, each.previous] for each in entries],
        documents={{each.digest: store.snapshot(each.digest).to_json() for each in entries}},
        composed=store.compose().to_json(),
        held_back=sorted(each.family["hidden"] for each in store.held_back()),
    )))
"""


def killed(db, *command):
    """Holds that each kill left the database as it was before the command, or as it is after."""
    arguments = [sys.executable, "-m", "tests.support.killed", db, *map(str, command)]
    old, *between, new = subprocess.run(arguments, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout.split()
    assert old != new and between and set(between) <= {old, new}


def winners(snapshot):
    own = [p for p in snapshot.promotions if p.subject.op in ("toy", GEMM)]
    return {p.subject: list(p.winners) for p in own}


def test_a_database_of_the_first_release_keeps_its_history_through_kills_during_the_upgrade(any_db, tmp_path):
    then = released(tmp_path, HISTORY, any_db, canonical_json(TOY.to_dict()))
    killed(any_db, "snapshot", "list")
    with Store(any_db) as store:
        assert [[each.digest, each.kind, each.previous] for each in store.history()] == then["history"]
        assert sorted(each.family["hidden"] for each in store.held_back()) == then["held_back"]
        assert winners(store.publish("now")) == winners(Snapshot.from_json(then["composed"], "it"))
        for digest, document in then["documents"].items():
            store.rollback(digest)
            assert store.live_snapshot().to_json() == document
            assert winners(store.compose()) == winners(store.live_snapshot())


@pytest.mark.parametrize("what", ["upload", "promote", "prune"])
def test_a_kill_leaves_the_old_state_or_the_new(any_db, tmp_path, what):
    tune(any_db, {64: 6.0})
    tune(any_db, {128: 5.0})
    tune(source := tmp_path / "gpu.db" if what == "upload" else any_db, {256: 4.0}, "canary")
    with Store(source, channel="canary") as store:
        (tmp_path / "bundle").write_text(store.export_bundle()[0])
    commands = {"upload": ["upload", tmp_path / "bundle"], "promote": ["snapshot", "promote", "canary"]}
    killed(any_db, *commands.get(what, ["snapshot", "prune", "--rollbacks", 0]))
    assert block(any_db) == (128 if what == "prune" else 256)
