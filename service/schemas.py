"""The bodies of requests and responses."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from kernelpick.core.choice import Choice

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


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: str
    snapshot: str
