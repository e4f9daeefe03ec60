"""The bodies of requests and responses."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kernelpick.core.lookup.choice import Choice
from kernelpick.core.usage.counts import MAX_COUNT, MAX_REPORTED
from kernelpick.store.schema import OverrideDocument

MAX_BATCH = 1000


class Lookup(BaseModel):
    model_config = ConfigDict(extra="forbid")

    op: str = Field(examples=["router_projection"])
    target: str = Field(examples=["gfx950"])
    shape: dict[str, Any] = Field(examples=[{"tokens": 1, "hidden": 7168, "experts": 896}])
    toolchain: str = Field("", examples=["triton=3.6.0,torch=2.11.0"])


class Batch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    lookups: Annotated[list[Lookup], Field(max_length=MAX_BATCH)]


class Choices(BaseModel):
    """In the order asked, all from one snapshot."""

    choices: list[Choice]


class Count(Lookup):
    hits: int = Field(ge=0, le=MAX_COUNT, strict=True)
    misses: int = Field(ge=0, le=MAX_COUNT, strict=True)


class Report(BaseModel):
    model_config = ConfigDict(extra="forbid")

    counts: Annotated[list[Count], Field(max_length=MAX_REPORTED)]


class Receipt(BaseModel):
    """`reasons` explains the first few rejections."""

    accepted: int
    rejected: int
    reasons: list[str]


class Refusal(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    snapshot: str


class Imported(BaseModel):
    """`records` counts by kind. `carried` names the held results that the publish took along."""

    added: int
    duplicate: int
    conflicting: int
    rejected: int
    records: dict[str, dict[str, int]]
    conflicts: list[str]
    snapshot: str | None
    carried: list[str]


# These only describe. A snapshot is sent as it is stored.


class PromotionDocument(BaseModel):
    op: str
    family: dict[str, int | bool | str]
    target: str
    toolchain: dict[str, str]
    winners: list[tuple[int, int, int, Literal["measured", "imported"], list[tuple[int, float]]]] = Field(
        description="In order: the least and most tokens, a candidate's index, the evidence, and the tuned sizes "
        "with their latencies in microseconds."
    )
    barred: list[int] = Field(description="The indices of candidates that must not be served in this family.")


class PartDocument(BaseModel):
    candidates: list[tuple[str, dict[str, Any], str]] = Field(description="A variant, a config and a source hash.")
    promotions: list[PromotionDocument] = Field(description="Within one family, the preferred first.")
    compiled: list[tuple[str, int]] = Field(description="The defaults that build and fit: an op, a candidate's index.")
    overrides: list[OverrideDocument] = []


class OpDocument(BaseModel):
    name: str
    summary: str
    fields: list[dict[str, Any]]
    variants: dict[str, dict[str, Any]]
    defaults: list[dict[str, Any]]


class SnapshotDocument(BaseModel):
    format: Literal[1]
    digest: str = Field(
        pattern="^[0-9a-f]{64}$",
        description="The SHA-256 of `format`, `ops` and `architectures`, as JSON with sorted keys and no spaces, "
        "with each part replaced by its own such hash.",
    )
    ops: dict[str, OpDocument]
    architectures: dict[str, PartDocument | str] = Field(
        description="Parts by name: an architecture's, as in `gfx950`, and in a large snapshot further ones, as in "
        "`gfx950/0110`. A part that was left out is given as its hash."
    )
