"""The routes."""

import contextlib
import os
import re
import threading
from collections.abc import AsyncIterator, Iterator
from importlib.metadata import version
from typing import Annotated, Any

from fastapi import FastAPI, Header, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError

from kernelpick.core import validation
from kernelpick.core.choice import Choice
from kernelpick.core.errors import InputError, KernelpickError, UnknownOpError, show
from kernelpick.core.lookup import lookup
from kernelpick.core.settings import Settings
from kernelpick.core.spec import find_op
from kernelpick.core.target import parse_target
from kernelpick.core.toolchain import parse_toolchain
from kernelpick.core.values import canonical_json
from kernelpick.service.limits import BodyLimit
from kernelpick.service.live import Live
from kernelpick.service.schemas import Batch, Choices, Health, Lookup, Problem, Receipt, Report
from kernelpick.service.usage import Key, UsageBuffer
from kernelpick.store import Store

_JSON = "application/json"
_NOT_FOUND: dict[int | str, dict[str, Any]] = {404: {"model": Problem}}
_BAD_INPUT: dict[int | str, dict[str, Any]] = {422: {"model": Problem}}
_DATABASE_DOWN: dict[int | str, dict[str, Any]] = {503: {"model": Problem}}
# The fields differ by op, so the route reads its own query, and this documents it.
_LOOKUP_PARAMETERS = [
    {"name": "target", "in": "query", "required": True, "schema": {"type": "string"}, "example": "gfx950"},
    {"name": "toolchain", "in": "query", "schema": {"type": "string"}, "example": "triton=3.6.0,torch=2.11.0"},
    {
        "name": "shape",
        "in": "query",
        "description": "The op's fields, each as a parameter of its own. `GET /v1/ops` lists them.",
        "style": "form",
        "explode": True,
        "schema": {"type": "object", "additionalProperties": True},
        "example": {"tokens": 1, "hidden": 7168, "experts": 896},
    },
]


def create_app(db: str | os.PathLike[str] | None = None) -> FastAPI:
    """The ASGI app for a database: by default `KERNELPICK_DB`, else the file in the user's data folder."""
    store = Store(db or Settings.from_environment().db_or_default)
    live = Live(store)
    usage = UsageBuffer(lambda usages: store.add_usage(usages), lambda where, keys: None)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        stop = threading.Event()
        threading.Thread(target=live.follow, args=(stop,), daemon=True).start()
        writer = threading.Thread(target=usage.follow, args=(stop,), daemon=True)
        writer.start()
        yield
        stop.set()
        writer.join(5)
        store.close()

    app = FastAPI(title="kernelpick", summary="Which kernel to use.", version=version("kernelpick"), lifespan=lifespan)
    app.add_middleware(BodyLimit)
    app.add_exception_handler(KernelpickError, _explain)
    app.add_exception_handler(RequestValidationError, _explain)
    _add_lookups(app, live, usage)
    _add_snapshots(app, live, store)
    _add_status(app, live, store)
    return app


async def _explain(_: Request, error: Exception) -> Response:
    status, detail = 404 if isinstance(error, UnknownOpError) else 422, str(error)
    if isinstance(error, RequestValidationError):
        detail = _describe(error)
    elif not isinstance(error, InputError):
        status = 503
    return Response(canonical_json({"detail": detail}), status, media_type=_JSON)


def _describe(error: RequestValidationError) -> str:
    problem = validation.first_problem(error.errors())
    place = problem["loc"][1:]
    if problem["type"] == "json_invalid":
        return f"the body is not JSON: {problem['ctx']['error']}, at character {place[0]}"
    if not place:
        return 'the body must be {"lookups": [...]}, sent with Content-Type: application/json'
    where = validation.path_of(place)
    if problem["type"] == "too_long":
        return f"{where}: {problem['msg']}; send smaller batches"
    return validation.explain(problem, place, (Batch if len(place) == 1 else Lookup).model_fields)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """A damaged database is bad input to whoever named it, but no fault of a request."""
    try:
        yield
    except InputError as error:
        raise KernelpickError(str(error)) from None


def _add_lookups(app: FastAPI, live: Live, usage: UsageBuffer) -> None:
    @app.get(
        "/v1/resolve/{op}",
        response_model=Choice,
        responses=_NOT_FOUND | _BAD_INPUT,
        openapi_extra={"parameters": _LOOKUP_PARAMETERS},
    )
    async def resolve(op: str, request: Request) -> Response:
        """The choice for one shape on one target."""
        query = request.query_params
        for name in ("target", "toolchain"):
            if len(query.getlist(name)) > 1:
                raise InputError(f"{name} is given twice; give it once")
        fields = tuple(pair for pair in query.multi_items() if pair[0] not in ("target", "toolchain"))
        body, key, hit = live.answers.choice(op, query.get("target", ""), query.get("toolchain", ""), fields)
        usage.add(key, hit, not hit)
        return Response(body, media_type=_JSON)

    @app.post(
        "/v1/resolve",
        response_model=Choices,
        responses=_NOT_FOUND | _BAD_INPUT | {400: {"model": Problem}, 413: {"model": Problem}},
    )
    def resolve_batch(batch: Batch) -> Response:
        """The choices for up to 1000 lookups. One bad lookup refuses the batch, and the message gives its index."""
        snapshot, choices = live.answers.snapshot, []
        for index, asked in enumerate(batch.lookups):
            try:
                spec, target = find_op(snapshot.ops, asked.op), parse_target(asked.target)
                choices.append(lookup(snapshot, spec, target, asked.shape, parse_toolchain(asked.toolchain)).to_dict())
            except InputError as error:
                raise type(error)(f"lookups[{index}]: {error}") from None
        return Response(canonical_json({"choices": choices}), media_type=_JSON)

    @app.post("/v1/usage", status_code=202, response_model=Receipt)
    def report(report: Report) -> Response:
        """Adds counts of hits and misses."""
        ops, reasons = live.answers.snapshot.ops, []
        for index, count in enumerate(report.counts):
            try:
                spec, target = find_op(ops, count.op), parse_target(count.target)
                key = Key.of(spec.name, target, parse_toolchain(count.toolchain), spec.shape(count.shape))
                usage.add(key, count.hits, count.misses)
            except InputError as error:
                reasons.append(f"counts[{index}]: {error}")
        receipt = {"accepted": len(report.counts) - len(reasons), "rejected": len(reasons), "reasons": reasons[:5]}
        return Response(canonical_json(receipt), 202, media_type=_JSON)

    @app.get("/v1/ops")
    async def ops() -> dict[str, Any]:
        """Every op, with its fields, variants, rules and defaults."""
        return {"ops": [spec.describe() for _, spec in sorted(live.answers.snapshot.ops.items())]}


def _add_snapshots(app: FastAPI, live: Live, store: Store) -> None:
    @app.get("/v1/snapshot", responses=_BAD_INPUT | {304: {"description": "The caller has the live snapshot."}})
    def live_snapshot(
        target: Annotated[str | None, Query(description="Leaves out other architectures' winners.")] = None,
        if_none_match: Annotated[str, Header()] = "",
    ) -> Response:
        """The live snapshot. Its digest is the ETag."""
        arch, answers = parse_target(target).arch if target else None, live.answers
        headers = {"ETag": f'"{answers.snapshot.digest}"', "Cache-Control": "no-cache"}
        if {headers["ETag"], "*"} & {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}:
            return Response(status_code=304, headers=headers)
        return Response(answers.document(arch), media_type=_JSON, headers=headers)

    @app.get("/v1/snapshots/{digest}", responses=_NOT_FOUND | _DATABASE_DOWN)
    def snapshot_by_digest(digest: str) -> Response:
        """Any snapshot that was ever published."""
        answers = live.answers
        with _reading():
            if digest == answers.snapshot.digest:
                document = answers.document(None)
            elif re.fullmatch("[0-9a-f]{64}", digest) and (snapshot := store.snapshot(digest)):
                document = snapshot.to_json()
            else:
                raise HTTPException(404, f"no snapshot {show(digest)}; the live one is {answers.snapshot.digest}")
        return Response(document, media_type=_JSON, headers={"ETag": f'"{digest}"'})


def _add_status(app: FastAPI, live: Live, store: Store) -> None:
    @app.get("/v1/campaigns", responses=_DATABASE_DOWN)
    def campaigns() -> dict[str, Any]:
        """The latest 100 runs, newest first."""
        with _reading():
            return {"campaigns": store.campaigns()}

    @app.get("/healthz")
    async def healthz() -> Health:
        """Whether the process answers."""
        return Health(status="ok", snapshot=live.answers.snapshot.digest)

    @app.get("/readyz")
    async def readyz() -> Health:
        """Ready once a snapshot is loaded. While the database fails, lookups go on and the status is `degraded`."""
        return Health(status="degraded" if live.problem else "ok", snapshot=live.answers.snapshot.digest)
