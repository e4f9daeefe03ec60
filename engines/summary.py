"""What an import did, file by file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from kernelpick.core.snapshot.imported.rows import OUTCOMES
from kernelpick.core.text import plural
from kernelpick.engines.survey import Survey
from kernelpick.store.transfer import ImportReport

_SHOWN = 3


def summary(survey: Survey, report: ImportReport) -> dict[str, Any]:
    """The document of `import --json`. Its totals count bundles' records and files' rows together."""
    verdicts = iter(report.verdicts)
    files: list[dict[str, Any]] = []
    for reading in survey.readings:
        judged = [(row, next(verdicts)) for row in reading.rows]
        counts = {outcome: sum(getattr(verdict, outcome) for _, verdict in judged) for outcome in OUTCOMES[:-1]}
        files.append(
            {"path": str(reading.path), "op": reading.op, **counts, "rejected": len(reading.rejected)}
            | {"notes": reading.notes, "conflicts": [f"{row.origin} {v.conflict}" for row, v in judged if v.conflict]}
            | {"rejections": [{"place": place, "reason": reason} for place, reason in reading.rejected]}
        )
    totals = {outcome: count + sum(file[outcome] for file in files) for outcome, count in report.totals.items()}
    declined = [{"path": str(path), "reason": reason} for path, reason in survey.declined]
    return report.to_dict() | totals | {"files": files, "declined": declined, "ignored": survey.ignored}


def remarks(document: Mapping[str, Any]) -> Iterator[str]:
    """The document's reasons, for a person. What many rows or files share is said once."""
    yield from (f"two promotions for {conflict}" for conflict in document["conflicts"])
    noted = defaultdict(list)
    for file in document["files"]:
        for note in file["notes"]:
            noted[note].append(file["path"])
    yield from (f"note: {_and_more(paths, 'file')}: {note}" for note, paths in noted.items())
    for file in document["files"]:
        if conflicts := file["conflicts"]:
            yield f"conflict: {conflicts[0]}" + (
                f" (and {len(conflicts) - 1} more in that file)" if conflicts[1:] else ""
            )
        places = defaultdict(list)
        for rejection in file["rejections"]:
            places[rejection["reason"]].append(rejection["place"])
        for reason, where in list(places.items())[:_SHOWN]:
            yield f"rejected: {file['path']}, {_and_more(where, 'row')}: {reason}"
        if len(places) > _SHOWN:
            yield f"rejected: {file['path']} has {plural(len(places) - _SHOWN, 'more reason')}; --json lists them all"
    yield from (f"declined: {each['reason']}" for each in document["declined"])
    if document["ignored"]:
        yield f"ignored: {plural(document['ignored'], 'file that is', 'files that are')} not named .csv, .tsv or .json"


def _and_more(items: list[str], kind: str) -> str:
    return items[0] + (f" and {plural(len(items) - 1, 'more ' + kind)}" if items[1:] else "")
