"""The line that an engine logs at its start."""

from __future__ import annotations

from collections.abc import Mapping

from kernelpick.core.hardware.target import Target
from kernelpick.core.hardware.toolchain import differences
from kernelpick.core.lookup.choose import is_own
from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.text import plural


def summary(snapshot: Snapshot, target: Target, toolchain: Mapping[str, str]) -> str:
    own = [p.subject for p in snapshot.promotions if p.winners and is_own(target, p.subject.target)]
    families = {(subject.op, subject.family) for subject in own}
    current = {(subject.op, subject.family) for subject in own if not differences(toolchain, subject.toolchain)}
    ops = {op for op, _ in families}
    count = plural(len(families), "family", "families")
    stale = f", {len(families - current):,} of them from another toolchain" if families - current else ""
    return (
        f"snapshot {snapshot.digest[:12]} on {target} has winners for {count}"
        f" in {len(ops)} of {plural(len(snapshot.ops), 'op')}{stale}"
    )
