"""An engine that computes nothing, for what `compare` and `accelerate` do around a real one.

`python -m tests.support.toy_engine ARGUMENT...` is the command line with this engine known.
"""

import contextlib
import json
import os
import random
import subprocess
import sys
from pathlib import Path

from kernelpick.engines.comparison.engine import Generation
from kernelpick.engines.launches import recorder

NAME = "tests.support.toy_engine"
WORKLOAD = {"op": "clamped_swiglu", "shape": {"width": 64}, "layers": 3, "tokens": [1, 4]}
HAS_A_KERNEL = "TOY_KERNEL" in os.environ

if HAS_A_KERNEL:
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def double(x):
        tl.store(x, 2 * tl.load(x))


class ToyEngine:
    """Its options say how the tuned side differs: `speedup`, `error`, and `fault`, a method in which it dies."""

    vocabulary = 1000

    def __init__(self, job):
        self.context, self.all_options = job.context, job.options
        self.switches = {name: os.environ.get(f"KERNELPICK_{name}") for name in ("APPLY", "SOURCE")}
        self.options = job.options if self.switches["APPLY"] else {}
        if file := job.options.get("hang"):
            worker = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
            Path(file).write_text(json.dumps([os.getpid(), worker.pid]))
            worker.wait()
        self._enter("start")

    def _enter(self, method):
        if self.options.get("fault") == method:
            print("(Core pid=1) ERROR 01-01 [core.py:1] torch.OutOfMemoryError: 3 GiB are missing")
            print("(Core pid=1) ERROR 01-01 [core.py:1] RuntimeError: See root cause above")
            os._exit(9)

    def describe(self):
        layer = {"kind": "linear", "what": "n=8", "layers": 3}
        census = {
            "snapshot": "ab" * 32,
            "taken": [layer | {"sizes": "1 to 4"}] if self.switches["APPLY"] else [],
            "left": [layer | {"why": "LoRA is on"}],
            "workloads": self.all_options.get("workloads", [WORKLOAD]),
        }
        facts = {"version": "1", "device": "abacus", "kv_cache_tokens": 100, "graph_sizes": [1], "serve": ["toy"]}
        return facts | {"census": census, "switches": self.switches}

    def generate(self, prompts, count):
        """A prefill takes half a second, and a decode step a millisecond for each request."""
        step_s = len(prompts) / 1000 / self.options.get("speedup", 1)
        return Generation([(0.5 + n * step_s, len(prompts)) for n in range(count)], [[1] * count for _ in prompts])

    def _logprob(self, tokens):
        return random.Random(str(tokens)).gauss(-7, 1)

    def prompt_logprobs(self, prompts, count):
        return [[self._logprob(row[: len(row) - back]) for back in reversed(range(count))] for row in prompts]

    def repeat_logprobs(self, prompts, tokens, count):
        error = self.options.get("error", 0) if len(prompts) == 4 else 0
        error += self.options.get("long_error", 0) * (len(prompts[0]) == self.context)
        pairs = zip(prompts, tokens, strict=True)
        return [[self._logprob(row + [token] * (n + 1)) + error for n in range(count)] for row, token in pairs]

    def profile(self, prompts, steps):
        self._enter("profile")
        return [("matmul", 10**9, 9 * 10**6)]

    def routes(self, prompts):
        return None

    @contextlib.contextmanager
    def recording(self, variables):
        if HAS_A_KERNEL:
            os.environ.update(variables)
            recorder.start()
            double[(1,)](torch.ones(1))
        yield

    def close(self):
        pass


if __name__ == "__main__":
    from kernelpick.cli import main
    from kernelpick.engines.comparison.job import DRIVERS

    DRIVERS[NAME] = f"{NAME}:ToyEngine"
    main()
