"""`GET /v1/resolve` against an empty FastAPI route, and across a publish. Needs Linux, and no GPU.

    python -m benchmarks.server

The server is `kernelpick serve` with its defaults, so it logs each request and counts it in metrics and usage.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fastapi import FastAPI, Response

from benchmarks.goals import Goals
from kernelpick.core.hardware.target import parse_target
from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.winners import Promotion, Subject, Winner
from kernelpick.core.values import Values
from kernelpick.service.server import listen
from kernelpick.service.worker import uvicorn_server
from kernelpick.store import Store

CONNECTIONS = 16
OP, TARGET = "router_projection", "mi355x"
WINNERS_PER_FAMILY = 50
_LENGTH = re.compile(rb"content-length: (\d+)")
_DIGEST = re.compile(rb'"snapshot":"(\w+)"')


@dataclass
class Load:
    requests: int = 0
    errors: int = 0
    seconds: float = 0
    server_cpu_s: float = 0
    client_cpu_s: float = 0
    slowest_s: float = 0
    last_reply: bytes = b""


@dataclass
class _Call:
    sent_at: float = 0
    reply: bytearray = field(default_factory=bytearray)


@dataclass(frozen=True)
class Server:
    pid: int
    port: int

    def cpu_s(self) -> float:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def load(self, requests: Iterator[bytes], done: Callable[[Load], bool]) -> Load:
        """One request in flight on each connection, over bare sockets: an HTTP library costs more than the server."""
        load, start, server_cpu, client_cpu = Load(), time.perf_counter(), self.cpu_s(), time.process_time()
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as stack:
            for _ in range(CONNECTIONS):
                connection = stack.enter_context(socket.create_connection(("127.0.0.1", self.port)))
                selector.register(connection, selectors.EVENT_READ, (connection, _Call(time.perf_counter())))
                connection.sendall(next(requests))
            while selector.get_map():
                for key, _ in selector.select(60) or sys.exit("error: the server was silent for a minute"):
                    connection, call = key.data
                    call.reply += connection.recv(65536) or sys.exit("error: the server closed a connection")
                    head, ended, body = call.reply.partition(b"\r\n\r\n")
                    if not ended or ((length := _LENGTH.search(head)) and len(body) < int(length[1])):
                        continue
                    now = time.perf_counter()
                    load.requests += 1
                    load.errors += not head.startswith(b"HTTP/1.1 200")
                    load.seconds, load.slowest_s = now - start, max(load.slowest_s, now - call.sent_at)
                    load.last_reply = bytes(body)
                    if done(load):
                        selector.unregister(connection)
                    else:
                        call.sent_at, call.reply = now, bytearray()
                        connection.sendall(next(requests))
        load.server_cpu_s, load.client_cpu_s = self.cpu_s() - server_cpu, time.process_time() - client_cpu
        return load


def serve_empty() -> None:
    app = FastAPI()

    @app.get("/empty")
    async def empty() -> Response:
        return Response()

    listener = listen("127.0.0.1", 0)
    print(f"serving on http://127.0.0.1:{listener.getsockname()[1]}", file=sys.stderr, flush=True)
    uvicorn_server(app).run([listener])


@contextlib.contextmanager
def started(log: Path, *arguments: str) -> Iterator[Server]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KERNELPICK_")}
    with log.open("w") as file, subprocess.Popen([sys.executable, *arguments], stderr=file, env=environment) as process:
        try:
            while not (port := re.search(r"serving on http://127\.0\.0\.1:(\d+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(f"error: a server did not start:\n{log.read_text()}")
                time.sleep(0.05)
            yield Server(process.pid, int(port[1]))
        finally:
            process.terminate()


def publish(db: str, families: range) -> None:
    spec, target = shipped().ops[OP], parse_target(TARGET)
    with Store(db) as store:
        campaign = store.begin_campaign({"name": "benchmark"}, TARGET, {}, [spec])
        for index in families:
            family = spec.family({"hidden": 7168, "experts": 8 * (index + 1)})
            candidate = spec.default({**family, "tokens": 1}, target)
            source = spec.variants[candidate.variant].source
            winners = [Winner(n, n, candidate, source, {n: 5.0}, "measured") for n in range(1, WINNERS_PER_FAMILY + 1)]
            store.promote(campaign, Promotion(Subject(OP, family, target, Values()), winners, []), {})
        store.publish("a benchmark")


def get(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode()


def lookup(tokens: int, experts: int) -> bytes:
    return get(f"/v1/resolve/{OP}?target={TARGET}&tokens={tokens}&hidden=7168&experts={experts}")


def describe(name: str, loads: list[Load]) -> None:
    requests = sum(load.requests for load in loads)
    print(
        f"{name:<28} {requests / sum(load.seconds for load in loads):6.0f} requests/s; CPU per request: "
        f"server {sum(load.server_cpu_s for load in loads) / requests * 1e6:4.0f} us, "
        f"client {sum(load.client_cpu_s for load in loads) / requests * 1e6:3.0f} us; "
        f"slowest {max(load.slowest_s for load in loads) * 1000:.0f} ms"
    )


def across_a_publish(server: Server, requests: Iterator[bytes], db: str, family: int) -> tuple[Load, bool]:
    """The load, and whether the answers came from a new snapshot by its end."""
    before = _DIGEST.findall(server.load(requests, lambda _: True).last_reply)

    def changed(load: Load) -> bool:
        return _DIGEST.findall(load.last_reply) not in (before, [])

    publisher = multiprocessing.Process(target=publish, args=(db, range(family, family + 1)))
    publisher.start()
    load = server.load(requests, lambda load: changed(load) or load.seconds > 120)
    publisher.join()
    return load, changed(load)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="for each server in each round")
    parser.add_argument("--winners", type=int, default=10_000, help="in the snapshot")
    options = parser.parse_args()
    families = max(options.winners // WINNERS_PER_FAMILY, 1)
    # A fleet asks for the same shapes again and again: here 8 families at 64 sizes, hits and misses.
    lookups = itertools.cycle([lookup(tokens, 128 * n) for tokens in range(1, 65) for n in range(1, 9)])
    nothing = itertools.repeat(get("/empty"))

    def timed(load: Load) -> bool:
        return bool(load.seconds > options.seconds)

    with tempfile.TemporaryDirectory() as folder:
        db = f"{folder}/benchmark.db"
        publish(db, range(families))
        with (
            started(Path(folder, "ours.log"), "-m", "kernelpick.cli", "serve", "--port", "0", "--db", db) as ours,
            started(Path(folder, "empty.log"), "-c", "import benchmarks.server as b; b.serve_empty()") as empty,
        ):
            rounds = [(empty.load(nothing, timed), ours.load(lookups, timed)) for _ in range(options.rounds + 1)]
            publishing, changed = across_a_publish(ours, lookups, db, families)
            unseen = ours.load((lookup(tokens, 128) for tokens in itertools.count(100)), timed)

    errors = sum(load.errors for load in (*itertools.chain(*rounds), publishing, unseen))
    del rounds[0]  # The warm-up.
    ratios = [(mine.requests / mine.seconds) / (base.requests / base.seconds) for base, mine in rounds]
    print(f"{families * WINNERS_PER_FAMILY} winners, {CONNECTIONS} connections, load average {os.getloadavg()[0]:.1f}")
    describe("an empty route", [base for base, _ in rounds])
    describe("512 repeated lookups", [mine for _, mine in rounds])
    describe("the same, across a publish", [publishing])
    describe("misses that never repeat", [unseen])
    print("each round's ratio:", *(f"{ratio:.2f}" for ratio in ratios))
    goals = Goals()
    goals.at_least("repeated lookups over the empty route, median of rounds", statistics.median(ratios), 0.7)
    goals.at_most("errors", errors, 0)
    goals.at_least("new snapshots served under load", changed, 1)
    goals.exit()


if __name__ == "__main__":
    main()
