"""Snapshots and questions for a resolver that follows a mock server, and what the server heard from it."""

import time

from kernelpick.core.snapshot.document import Snapshot
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.kernels.ops import gemm
from kernelpick.kernels.runtime import hardware
from tests.support.kernel_checks import target_for
from tests.support.toy import promotion, snapshot, winner

OLD, NEW = (snapshot(promotion("mi355x", winner(1, 8, block=block))) for block in (128, 256))
ASKED = {"target": "mi355x", "tokens": 1, "hidden": 1024}


def trickle(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\n")
    for _ in range(100):
        handler.wfile.write(b"X-More: soon\r\n")
        time.sleep(0.05)


FAULTS = {
    "error": lambda handler: handler.reply(500, b""),
    "rubbish": lambda handler: handler.reply(200, b"<html>"),
    "edited": lambda handler: handler.reply(200, NEW.to_json().replace('"block":256', '"block":64').encode()),
    "cut short": lambda handler: handler.reply(200, NEW.to_json()[:-20].encode()),
    "hangs up": lambda handler: None,
    "trickles": trickle,
}


def block(resolver):
    return resolver.resolve("toy", **ASKED).config["block"]


def totals(mock):
    found = {}
    for count in mock.counts:
        hits, misses = found.get(count["shape"]["tokens"], (0, 0))
        found[count["shape"]["tokens"]] = hits + count["hits"], misses + count["misses"]
    return found


def gemm_snapshot(device, variant, *configs):
    """Each config takes the next 16 tokens."""
    target, spec = target_for(device), gemm.OP.spec
    subject = Subject("gemm", spec.family({"n": 272, "k": 528}), target, hardware.toolchain_for(target))
    winners = [
        Winner(
            16 * i + 1, 16 * i + 16, spec.variants[variant].complete(config, target), spec.variants[variant].source, {}
        )
        for i, config in enumerate(configs)
    ]
    return Snapshot([spec], [Promotion(subject, winners)])
