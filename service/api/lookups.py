"""The routes that answer lookups, and the one that takes counts of those made elsewhere."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

from kernelpick.core.errors import InputError, UnknownOpError
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.hardware.toolchain import parse_toolchain
from kernelpick.core.lookup.choice import Choice
from kernelpick.core.snapshot.channels import STABLE, parse_channel
from kernelpick.core.spec.op import find_op
from kernelpick.core.values import canonical_json
from kernelpick.service.api.answers import Answer, Answers, answer, has_channel_field
from kernelpick.service.api.reading import Channel
from kernelpick.service.api.schemas import Batch, Choices, Receipt, Report
from kernelpick.service.api.usage import Key, UsageBuffer
from kernelpick.service.live import Live
from kernelpick.service.middleware.auth import REPORT_PATH
from kernelpick.service.middleware.metrics import Metrics
from kernelpick.service.problems import JSON, documented

MAX_REASONS = 5
# The fields differ by op, so the route reads its own URL, and this documents it.
_LOOKUP_PARAMETERS = [
    {"name": "op", "in": "path", "required": True, "schema": {"type": "string"}, "example": "router_projection"},
    {"name": "target", "in": "query", "required": True, "schema": {"type": "string"}, "example": "gfx950"},
    {"name": "toolchain", "in": "query", "schema": {"type": "string"}, "example": "triton=3.6.0,torch=2.11.0"},
    {"name": "channel", "in": "query", "schema": {"type": "string"}, "example": STABLE},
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


class _BareRoute(APIRoute):
    """Hands the request straight to its function. FastAPI's parsing of parameters costs more than a cached lookup."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        return self.endpoint


def add_lookups(app: FastAPI, live: Live, usage: UsageBuffer, metrics: Metrics) -> None:
    def count(given: Answer, ready: bool) -> None:
        metrics.lookup(given.key.op, given.match)
        if ready:  # What the shipped winners miss, the database may well have.
            usage.add(given.key, int(given.hit), int(not given.hit))

    def answers_of(channel: str) -> Answers:
        return live.answers if (name := parse_channel(channel)) == STABLE else live.published(name)

    async def resolve(request: Request) -> Response:
        """The choice for one shape on one target."""
        ready, answers, op, query = live.ready, live.answers, request.path_params["op"], request.scope["query_string"]
        if (b"channel" in query or b"%" in query) and not has_channel_field(answers.snapshot, op):
            answers = answers_of(request.query_params.get("channel", STABLE))
        try:
            given = answers.to_query(op, query)
        except UnknownOpError:
            live.published()  # Only the database can say that an op does not exist.
            raise
        count(given, ready)
        return Response(given.body, media_type=JSON)

    app.router.add_api_route(
        "/v1/resolve/{op}",
        resolve,
        response_model=Choice,
        responses=documented(404, 422, 503),
        openapi_extra={"parameters": _LOOKUP_PARAMETERS},
        route_class_override=_BareRoute,
    )

    @app.post("/v1/resolve", response_model=Choices, responses=documented(400, 404, 408, 413, 422, 503))
    def resolve_batch(batch: Batch, channel: Channel = STABLE) -> Response:
        """The choices for up to 1000 lookups. One bad lookup refuses the batch, and the message gives its index."""
        ready, held, answers = live.ready, answers_of(channel), []
        for index, asked in enumerate(batch.lookups):
            try:
                answers.append(
                    answer(held.snapshot, held.channel, asked.op, asked.target, asked.toolchain, asked.shape)
                )
            except InputError as error:
                if isinstance(error, UnknownOpError):
                    live.published()
                raise type(error)(f"lookups[{index}]: {error}") from None
        for given in answers:
            count(given, ready)
        return Response(b'{"choices":[%b]}' % b",".join(given.body for given in answers), media_type=JSON)


def add_reports(app: FastAPI, live: Live, usage: UsageBuffer) -> None:
    @app.post(REPORT_PATH, status_code=202, response_model=Receipt, responses=documented(400, 404, 408, 413, 422, 503))
    def report_usage(report: Report, channel: Channel = STABLE) -> Response:
        """Adds up to 2000 counts of hits and misses. An entry that no lookup could ask for is rejected alone."""
        held, reasons = live.published(parse_channel(channel)), []
        for index, count in enumerate(report.counts):
            try:
                spec, target = find_op(held.snapshot.ops, count.op), parse_target(count.target)
                key = Key.of(spec.name, target, parse_toolchain(count.toolchain), spec.shape(count.shape), held.channel)
            except InputError as error:
                reasons.append(f"counts[{index}]: {error}")
                continue
            if (count.hits or count.misses) and not usage.add(key, count.hits, count.misses):
                reasons.append(f"counts[{index}]: the server has no room for a new key; report it again later")
        rejected = len(reasons)
        receipt = {"accepted": len(report.counts) - rejected, "rejected": rejected, "reasons": reasons[:MAX_REASONS]}
        return Response(canonical_json(receipt), 202, media_type=JSON)
