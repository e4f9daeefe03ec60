"""Bundles: a database's results as one JSON document, to carry to another. A bundle is data, and names no code."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from kernelpick.core.errors import InputError, show
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.trial import Stage, Status
from kernelpick.core.spec.fields import MAX_SIZE
from kernelpick.core.spec.op import OpSpec
from kernelpick.core.values import canonical_json
from kernelpick.store import encoding, imports
from kernelpick.store.checks import (
    Check,
    Misfit,
    flag,
    free_form,
    label,
    list_of,
    mapping_of,
    matching,
    moment,
    number,
    one_of,
    optional,
    pair,
    record,
    such_that,
    text,
    whole,
)

FORMAT = "kernelpick-bundle"
VERSION = 1
MAX_BYTES = 256 * 2**20
# Of the parts that have no fixed form: a campaign's definition, a promotion's results, a build's resources.
MAX_DEPTH = 16
# A family is part of an index, whose entries PostgreSQL limits to 2,700 bytes.
MAX_KEY_BYTES = 2000
# The lists of records, in the order in which they can be written.
KINDS = ("ops", "campaigns", "builds", "trials", "promotions", "imports")
_MARK = re.compile(rb'"format"\s*:\s*"%s"' % FORMAT.encode())
_AGAIN = "Write it again with `kernelpick export --format bundle -o FILE`"

Record = dict[str, Any]


@dataclass(frozen=True)
class Bundle:
    """Checked records by kind, and the subjects that they refer to by position."""

    subjects: list[Record]
    records: Mapping[str, list[Record]]


def is_bundle(data: bytes) -> bool:
    """Also true of one that is cut short, so that it is refused as a damaged bundle."""
    return _MARK.search(data) is not None


def write(content: Mapping[str, list[Record]]) -> str:
    # Without that key, a release from before it can read the bundle.
    content = {kind: each for kind, each in content.items() if each or kind != "imports"}
    return encoding.dumps({"format": FORMAT, "version": VERSION, "digest": _digest(content), **content})


def read(data: bytes, origin: str) -> Bundle:
    """Checks all of it. `origin` says in messages where it came from."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{origin} is over the {MAX_BYTES >> 20} MiB limit for a bundle. Export it with --no-trials")
    try:
        document = encoding.loads(data)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deep" if isinstance(error, RecursionError) else str(error)[:100]
        raise InputError(f"{origin} is cut short or damaged ({cause}). {_AGAIN}") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError(f"{origin} is not a bundle. {_AGAIN}")
    if (version := document.pop("version", None)) != VERSION:
        raise InputError(
            f"{origin} is a bundle of version {show(version)}, and this release reads {VERSION}. Upgrade kernelpick"
        )
    digest = document.pop("digest", None)
    try:
        content = _CONTENT({"imports": []} | document)
        _check_links(content)
    except Misfit as misfit:
        raise InputError(f"{origin} is not a usable bundle: {misfit}. {_AGAIN}") from None
    if digest != _digest(document):
        raise InputError(f"{origin} does not match its digest, so it was edited or damaged. {_AGAIN}")
    return Bundle(content.pop("subjects"), content)


def _digest(content: Mapping[str, Any]) -> str:
    # Not `content_hash`, which refuses the NaNs that failed trials hold.
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _check_links(content: Mapping[str, list[Record]]) -> None:
    campaigns = {each["uid"] for each in content["campaigns"]}
    for kind in KINDS:
        if len({each["uid"] for each in content[kind]}) < len(content[kind]):
            raise Misfit(f"has two {kind} with one uid")
    for kind in ("trials", "promotions"):
        for index, each in enumerate(content[kind]):
            if each["campaign"] not in campaigns or each["subject"] >= len(content["subjects"]):
                raise Misfit(f"lacks the campaign or the subject of {kind}[{index}]")


def _target(value: Any) -> str:
    try:
        return parse_target(value).name
    except InputError:
        raise Misfit(f"must be a target that this release knows, got {show(value)}") from None


def _value(value: Any) -> Any:
    if isinstance(value, str):
        return label(value)
    if isinstance(value, int) and abs(value) < 2**63:
        return value
    raise Misfit(f"must be a whole number, true, false or text, got {show(value)}")


def _keyed(fields: Check, *key: str) -> Check:
    def check(value: Any) -> Any:
        checked = fields(value)
        if sum(len(canonical_json(checked[name])) for name in key) > MAX_KEY_BYTES:
            raise Misfit(f"has over {MAX_KEY_BYTES} bytes in its {', '.join(key)}")
        return checked

    return check


def _op(value: Any) -> Record:
    op: Record = _OP(value)
    try:
        spec = OpSpec.from_dict(op["description"])
    except InputError as error:
        raise Misfit(f"is not a valid description: {error}") from None
    if spec.name != op["name"] or any(name != variant.name for name, variant in spec.variants.items()):
        raise Misfit("has two names for the op or for a variant")
    return op


def _import(value: Any) -> Record:
    batch: Record = record(**_ROW, op=label, content=lambda content: content)(value)
    imports.check(batch["op"], batch["content"])
    return batch


def _winners(value: Any) -> list[Record]:
    winners: list[Record] = list_of(_WINNER)(value)
    last = 0
    for winner in winners:
        if not last < winner["low"] <= winner["high"]:
            raise Misfit(f"must be in order and without overlap, and tokens {winner['low']} to {winner['high']} is not")
        last = winner["high"]
    return winners


_UID = matching("32 hex digits", "[0-9a-f]{32}")
_VALUES = mapping_of(_value)
_TOOLCHAIN = mapping_of(label)
_TOKENS = whole(0, MAX_SIZE)
_STATUS = one_of(*get_args(Status))
_FREE = free_form(MAX_DEPTH)
_ROW = {"uid": _UID, "created_at": moment}
_SEQUENCE = {"sequence": whole(0, 2**62)}
_LINKS = {"campaign": _UID, "subject": whole(0, 2**31)}
_CANDIDATE = {"variant": label, "config": _VALUES, "source": label}

_FIELD = record(
    name=label,
    default=optional(_value),
    choices=list_of(label),
    minimum=_TOKENS,
    per_family=list_of(pair(_value, text)),
)
_VARIANT = record(
    name=label,
    source=label,
    params=mapping_of(record(values=list_of(_value), when=text)),
    supports=text,
    search=text,
    compiles=flag,
)
_DESCRIPTION = record(
    name=label,
    summary=such_that("text without NULs or surrogates", lambda v: isinstance(v, str) and v == encoding.storable(v)),
    fields=list_of(_FIELD),
    variants=mapping_of(_VARIANT),
    defaults=list_of(record(variant=label, config=_VALUES, when=text)),
    examples=list_of(_VALUES),
    requires=text,
)
_OP = record(**_ROW, **_SEQUENCE, name=label, shipped=label, description=_DESCRIPTION)
_LATENCY = such_that("a time above zero", lambda v: type(v) in (int, float) and 0 < v < 1e15)
_WINNER = record(
    **_CANDIDATE,
    low=_TOKENS,
    high=_TOKENS,
    evidence=one_of("measured", "imported"),
    latency_us=list_of(pair(_TOKENS, _LATENCY)),
)
_SUBJECT = record(op=label, family=_VALUES, target=_target, toolchain=_TOOLCHAIN)
_CAMPAIGN = record(
    **_ROW, name=text, target=text, status=label, toolchain=_TOOLCHAIN, definition=_FREE, finished_at=optional(moment)
)
_BUILD = record(
    **_ROW,
    **_CANDIDATE,
    op=label,
    family=_VALUES,
    arch=label,
    triton=label,
    status=_STATUS,
    detail=text,
    binary_hash=label,
    resources=_FREE,
)
_TRIAL = record(
    **_ROW,
    **_LINKS,
    **_CANDIDATE,
    tokens=_TOKENS,
    status=_STATUS,
    detail=text,
    stage=one_of(*get_args(Stage)),
    heat=label,
    timing=label,
    cache_policy=text,
    samples_us=list_of(number),
    errors=mapping_of(number),
)
_PROMOTION = record(
    **_ROW, **_SEQUENCE, **_LINKS, winners=_winners, barred=list_of(record(**_CANDIDATE)), results=_FREE
)
_CONTENT = record(
    subjects=list_of(_keyed(_SUBJECT, "op", "family", "toolchain")),
    ops=list_of(_op),
    campaigns=list_of(_CAMPAIGN),
    builds=list_of(_keyed(_BUILD, "op", "family", "arch", "triton")),
    trials=list_of(_TRIAL),
    promotions=list_of(_PROMOTION),
    imports=list_of(_import),
)
