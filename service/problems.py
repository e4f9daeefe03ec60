"""How an error becomes a response."""

from __future__ import annotations

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel

from kernelpick.core import validation
from kernelpick.core.errors import InputError, UnknownOpError
from kernelpick.core.snapshot.channels import UnknownChannelError
from kernelpick.core.values import canonical_json
from kernelpick.service.api.schemas import Count, Lookup, Refusal

JSON = "application/json"
UNCHANGED: dict[int | str, dict[str, Any]] = {304: {"description": "The caller has this snapshot."}}


def problem(status: int, detail: str) -> Response:
    return Response(canonical_json({"detail": detail}), status, media_type=JSON)


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """A route's refusals, for OpenAPI."""
    return {status: {"model": Refusal} for status in statuses}


async def explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        key, entry = ("counts", Count) if request.scope["path"].rstrip().endswith("/usage") else ("lookups", Lookup)
        return problem(422, _describe(error, key, entry))
    if isinstance(error, InputError):
        return problem(404 if isinstance(error, UnknownOpError | UnknownChannelError) else 422, str(error))
    return problem(503, str(error))


def _describe(error: RequestValidationError, key: str, entry: type[BaseModel]) -> str:
    """A body has one `key`, whose value lists entries."""
    first = validation.first_problem(error.errors())
    place = first["loc"][1:]
    if first["type"] == "json_invalid":
        return f"the body is not JSON: {first['ctx']['error']}, at character {place[0]}"
    if not place:
        return f'the body must be {{"{key}": [...]}}, sent with Content-Type: application/json'
    if first["type"] == "too_long":
        return f"{validation.path_of(place)}: {first['msg']}; send smaller batches"
    return validation.explain(first, place, [key] if len(place) == 1 else entry.model_fields)
