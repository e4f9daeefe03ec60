"""`kernelpick resolve` and `kernelpick ops`."""

from __future__ import annotations

from typing import Annotated

import typer

from kernelpick.cli.common import Channel, Db, Json, live_snapshot, pairs, print_json
from kernelpick.core.errors import InputError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.lookup.choose import lookup
from kernelpick.core.spec.op import OpSpec, find_op
from kernelpick.core.values import spell
from kernelpick.resolver import sources

_SERVER_TIMEOUT_S = 10.0


def resolve(
    op: Annotated[str, typer.Argument(help="As in router_projection. `kernelpick ops` lists them.")],
    target: Annotated[str, typer.Option(help="As in gfx950, gfx942:304, mi300x, sm_90, h100 or cpu.")],
    shape: Annotated[list[str] | None, typer.Argument(metavar="name=value...", help="The op's fields.")] = None,
    toolchain: Annotated[str, typer.Option(help="What to judge `stale` by, as in triton=3.6.0,torch=2.11.0.")] = "",
    explain: Annotated[bool, typer.Option("--explain", help="Say why the others did not apply.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Refuse stale winners.")] = False,
    source: Annotated[str | None, typer.Option(help="Ask a server's URL or a snapshot file, not a database.")] = None,
    channel: Channel = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print which kernel to use for a shape on a target."""
    if source and db:
        raise InputError("--source and --db each say where to look; give one")
    snapshot = sources.fetch(source, _SERVER_TIMEOUT_S, channel) if source else live_snapshot(db, channel)
    spec = find_op(snapshot.ops, op)
    notes: list[str] = []
    choice = lookup(
        snapshot, spec, parse_target(target), spec.from_text(pairs(shape)), parse_toolchain(toolchain), notes, strict
    )
    if as_json:
        print_json(choice.to_dict() | ({"explanation": notes} if explain else {}))
        return
    shown = choice.to_dict() | {"config": spell(choice.config), "stale": str(choice.stale).lower()}
    for name, value in shown.items():
        print(f"{name:<11}{'-' if value is None else value}")
    if explain:
        print("\nnot chosen:", *(notes or ["there was nothing else to choose"]), sep="\n  ")


def ops(
    op: Annotated[str | None, typer.Argument(help="Only this op.")] = None,
    channel: Channel = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the ops, with their fields and variants."""
    known = live_snapshot(db, channel).ops
    specs = [find_op(known, name) for name in ([op] if op else sorted(known))]
    if as_json:
        print_json({"ops": [spec.describe() for spec in specs]})
    else:
        print("\n\n".join(map(_describe, specs)))


def _describe(spec: OpSpec) -> str:
    lines = [spec.name, f"  {spec.summary}", "  fields"]
    for field in spec.shape_fields:
        default = "" if field.default is None else f"; by default {str(field.default).lower()}"
        lines.append(f"    {field.name:<16}{field.valid}{default}")
    for name, variant in sorted(spec.variants.items()):
        lines.append(f"  variant {name}, where {variant.supports}")
        for parameter, param in variant.params.items():
            only = "" if param.when == "True" else f"  (if {param.when})"
            lines.append(f"    {parameter:<22}{', '.join(str(value) for value in param.values)}{only}")
    return "\n".join(lines)
