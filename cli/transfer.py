"""`kernelpick export` and `kernelpick import`."""

from __future__ import annotations

import enum
from pathlib import Path
from typing import Annotated

import typer

from kernelpick.cli.common import (
    Db,
    Json,
    database,
    live_snapshot,
    note,
    print_json,
    refuse_the_database,
    require,
    write_file,
)
from kernelpick.cli.snapshots import existing_store
from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import Target, parse_target


class Format(enum.StrEnum):
    SNAPSHOT = "snapshot"
    BUNDLE = "bundle"
    AITER = "aiter"
    VLLM = "vllm"
    SGLANG = "sglang"


_USE = {
    Format.AITER: "AITER reads a table from its variable, such as AITER_CONFIG_FMOE, in place of all its own files",
    Format.VLLM: "vLLM reads the Triton MoE files with VLLM_TUNED_CONFIG_FOLDER={}, others only from its own folders",
    Format.SGLANG: "SGLang reads the MoE files with SGLANG_MOE_CONFIG_DIR={}, in place of all its own",
}


def export(
    kind: Annotated[
        Format,
        typer.Option(
            "--format",
            help="snapshot: the live one, for Resolver(path). bundle: all results, for import. "
            "aiter, vllm, sglang: that engine's own files.",
        ),
    ],
    output: Annotated[Path, typer.Option("-o", "--output", help="The file to write; for an engine, the folder.")],
    target: Annotated[str | None, typer.Option(help="For an engine: only what it reads on this target.")] = None,
    no_trials: Annotated[bool, typer.Option("--no-trials", help="Leave trials and builds out of a bundle.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write a snapshot, a bundle or an engine's tuned files."""
    refuse_the_database(output, db)
    if target is not None and kind not in _USE:
        raise InputError(f"a {kind} holds every target; leave --target out")
    details: dict[str, object]
    if kind in _USE:
        files, notes = _engine_files(kind, None if target is None else parse_target(target), db)
        _write_folder(output, files)
        notes.append(_USE[kind].format(output.absolute()))
        details, what = {"files": sorted(files), "notes": notes}, f"{len(files)} file{'s' * (len(files) > 1)}"
        if not as_json:
            note("\n".join(notes))
    elif kind is Format.BUNDLE:
        with existing_store(db) as store:
            text, counts = store.export_bundle(with_trials=not no_trials)
        details, what = {"records": counts}, ", ".join(f"{count} {name}" for name, count in counts.items())
        write_file(output, text)
    else:
        snapshot = live_snapshot(db)
        details, what = {"snapshot": snapshot.digest}, f"snapshot {snapshot.digest[:12]}"
        write_file(output, snapshot.to_json())
    if as_json:
        print_json({"format": kind.value, "path": str(output), **details})
    else:
        print(f"wrote {what} to {output}")


def _engine_files(kind: Format, target: Target | None, db: str | None) -> tuple[dict[str, str], list[str]]:
    from kernelpick.engines import sglang
    from kernelpick.engines.aiter import export as aiter
    from kernelpick.engines.vllm import config_files as vllm

    notes: list[str] = []
    if kind is Format.AITER:
        with existing_store(db) as store:
            rows = store.imported_rows()
        files, notes = aiter.row_files(rows, target), list(aiter.cautions(rows, target))
    elif kind is Format.SGLANG:
        files = sglang.snapshot_files(live_snapshot(db), target)
    else:
        from kernelpick.engines.vllm.triton_moe.files import tuned_files

        snapshot = live_snapshot(db)
        files = vllm.snapshot_files(snapshot, target, every_name=target is not None)
        tuned, notes = tuned_files(snapshot, target)
        notes += (f"{name} has our winners in place of the imported entries" for name in sorted(files.keys() & tuned))
        files |= tuned
    if not files:
        fix = "Import its files" + (" or tune vllm.triton_moe" if kind is Format.VLLM else "") + ", and publish"
        problem = f"the live snapshot has nothing for {kind}{f' on {target}' if target else ''}. {fix}"
        raise InputError("\n  ".join([problem, *notes]))
    return files, notes


def _write_folder(folder: Path, files: dict[str, str]) -> None:
    """Files of other names that are there already stay."""
    for name, text in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = (
                "a file is in the way" if isinstance(error, FileExistsError | NotADirectoryError) else error.strerror
            )
            raise InputError(
                f"cannot make the folder {(folder / name).parent}: {cause}. Name another with -o"
            ) from None
        write_file(folder / name, text)


def import_files(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH...",
            help="Bundles; AITER's, vLLM's or SGLang's tuned files; folders of them.",
            show_default=False,
        ),
    ],
    target: Annotated[
        str | None, typer.Option(help="The device of the files that do not name theirs, as in mi300x.")
    ] = None,
    no_publish: Annotated[bool, typer.Option("--no-publish", help="Leave the live snapshot as it is.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Add results from files to the database, and publish. If a file that you name is refused, nothing is added."""
    given = None if target is None else parse_target(target)
    require("store")
    from kernelpick.core.snapshot.imported.rows import OUTCOMES
    from kernelpick.engines.summary import remarks, summary
    from kernelpick.engines.survey import survey
    from kernelpick.store import Store

    found = survey(paths, given)
    reason = f"import of {paths[0].name or paths[0]}" + (f" and {len(paths) - 1} more" if paths[1:] else "")
    with Store(database(db)) as store:
        report = store.import_bundles(found.bundles, None if no_publish else reason, found.rows)
    document = summary(found, report)
    if as_json:
        print_json(document)
        return
    for remark in remarks(document):
        note(remark)
    if ops := sorted({reading.op for reading in found.readings if reading.rows}):
        print(f"read {len(found.readings)} and declined {len(found.declined)} files, for {', '.join(ops)}")
    print(", ".join(f"{document[outcome]} {outcome}" for outcome in OUTCOMES))
    print(f"snapshot {report.snapshot} is live" if report.snapshot else "`kernelpick snapshot publish` makes them live")
