"""Writes `configs/shipped/`: the built-in ops and those for vLLM, with their compiled defaults and their winners.

    python scripts/ship.py [--db TUNED.db]

The winners already shipped stay, except where the database has a promotion for the same family and target.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import Snapshot, shipped
from kernelpick.core.snapshot.winners import CompiledDefault
from kernelpick.engines.vllm.ops.entry import OPS as LAYER_OPS
from kernelpick.kernels.registry import builtin_ops
from kernelpick.store import Store
from kernelpick.tuner.workflows.screening import ARCHITECTURES, compile_defaults, screener

FOLDER = Path(__file__).parent.parent / "configs" / "shipped"


def compiled_defaults() -> Iterator[CompiledDefault]:
    """The defaults that build without spills and fit, for every example that they apply to."""
    for arch in ARCHITECTURES:
        with screener(parse_target(arch)) as tools:
            for name in builtin_ops():
                for shape, build in compile_defaults(tools, tools.ops[name]):
                    if build.status != "ok" or build.resources["spills"]:
                        sys.exit(f"{name}: {build.candidate} on {arch} at {shape}: {build.detail or 'spills'}")
                    yield CompiledDefault(name, arch, build.candidate, build.source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--db", help="a database whose GPU winners are to be shipped")
    db = parser.parse_args().db
    promotions = shipped().promotions
    if db:
        with Store(db) as store:
            promotions = store.compose().promotions
    latest = {(p.subject.op, p.subject.family, p.subject.target): p for p in reversed(promotions)}
    compiled = list(compiled_defaults())
    for name, op in (builtin_ops() | {op.name: op for op in LAYER_OPS}).items():
        own = [p for p in latest.values() if p.subject.op == name and p.subject.target.backend != "cpu"]
        text = Snapshot([op.spec], own, [default for default in compiled if default.op == name]).to_json(indent=1)
        # One line for each candidate and each winner, so that a diff is readable.
        text = re.sub(r"\n {5,}|\n {4}(?=[\]}])", "", text)
        (FOLDER / f"{name}.json").write_text(text + "\n")
        print(f"{name}: {len(own)} promotions")


if __name__ == "__main__":
    main()
