"""The process that holds one engine: `python -m kernelpick.engines.comparison.child DRIVER JOB MEASUREMENT RECORD`.

`RECORD` has the variables under which to record its launches at the end, or none. Its input closes with the parent.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import pkgutil
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from kernelpick.core.errors import InputError, KernelpickError
from kernelpick.core.files import write_whole
from kernelpick.core.lifetime import die_with_parent
from kernelpick.engines.comparison.engine import Engine
from kernelpick.engines.comparison.job import EngineJob, Measurement
from kernelpick.engines.comparison.measuring import measure
from kernelpick.engines.comparison.recording import record_steps


def main(driver: str, job_text: str, output: str, record: str) -> None:
    die_with_parent(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Or an engine that asks a question would wait for ever.
    job, found, began = EngineJob(**json.loads(job_text)), Measurement(), time.monotonic()

    def save() -> None:
        write_whole(Path(output), json.dumps(asdict(found)).encode())

    with contextlib.ExitStack() as stack:
        try:
            engine: Engine = pkgutil.resolve_name(driver)(job)
            stack.callback(engine.close)
            found.start_s = round(time.monotonic() - began, 1)
            found.description = engine.describe()
            gc.freeze()  # A full collection would pause the clock that times the steps.
            for stage in measure(engine, job.requests, found):
                found.fraction, found.doing = stage
                save()
            found.description = engine.describe()  # Only now is it known which launches had a winner.
            if variables := json.loads(record):
                found.doing = "recording its Triton launches"
                save()
                record_steps(engine, job.requests, variables)
            found.fraction, found.doing = 1.0, "stopping"
        except Exception as error:  # noqa: BLE001 - the parent shows it.
            traceback.print_exc()
            found.error = str(error) if isinstance(error, KernelpickError) else f"{type(error).__name__}: {error}"
            found.bad_input = isinstance(error, InputError)
        save()


if __name__ == "__main__":
    main(*sys.argv[1:])
