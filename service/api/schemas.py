"""The bodies of requests and responses."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from kernelpick.core.lookup.choice import Choice
from kernelpick.core.usage.counts import MAX_COUNT, MAX_REPORTED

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


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    snapshot: str
