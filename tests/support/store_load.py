"""Writers and readers in processes of their own: `python -m tests.support.store_load DB WRITERS STEPS`.

They are forked from one that has done the imports, so that they start at the same moment.
"""

import multiprocessing
import sys

import psycopg  # noqa: F401

from kernelpick.core.snapshot.document import shipped
from kernelpick.core.snapshot.trial import Trial
from kernelpick.core.usage.counts import Usage
from kernelpick.core.values import Values
from kernelpick.store import Store, migrate  # noqa: F401
from tests.support.toy import TOOLCHAIN, begin, candidate, promotion, subject, winner

READERS = 2


def write(db, number, steps, start):
    start.wait()
    with Store(db) as store:
        campaign = begin(store)
        for step in range(steps):
            # All race for one new subject and one usage key, and each promotes a family of its own.
            store.add_trials(campaign, subject(hidden=1 + step), [Trial(candidate("plain"), "plain-1", number, "ok")])
            store.add_usage([Usage("toy", "mi355x", TOOLCHAIN, Values(tokens=1), 1, 2)])
            store.promote(campaign, own := promotion("mi355x", winner(1, 8), hidden=1024 * number + step), {})
        assert own in store.publish("a test").promotions
        store.end_campaign(campaign, "finished")


def read(db, start, done):
    start.wait()
    with Store(db) as store:
        seen = 0
        while not done.wait(0.1):
            count = len(store.live_snapshot().promotions)
            assert count >= seen
            seen = count


def main(db, writers, steps):
    shipped()
    fork = multiprocessing.get_context("fork")
    start, done = fork.Barrier(writers + READERS), fork.Event()
    processes = [fork.Process(target=write, args=(db, n + 1, steps, start)) for n in range(writers)]
    processes += [fork.Process(target=read, args=(db, start, done)) for _ in range(READERS)]
    for process in processes:
        process.start()
    for process in processes[:writers]:
        process.join()
    done.set()
    for process in processes[writers:]:
        process.join()
    return any(process.exitcode for process in processes)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], *map(int, sys.argv[2:])))
