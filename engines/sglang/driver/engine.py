"""SGLang's offline `Engine`, with its default processes, as a comparison's engine."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import json
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.server_args import ServerArgs

from kernelpick.core.errors import InputError
from kernelpick.engines.comparison.engine import Generation, Prompts
from kernelpick.engines.comparison.job import MAX_NEW_TOKENS, EngineJob
from kernelpick.engines.comparison.options import context_within, flags, with_layers
from kernelpick.engines.sglang.driver import scheduler

_OVERRIDES = "json_model_override_args"


class SglangEngine:
    def __init__(self, job: EngineJob) -> None:
        options: dict[str, Any] = {
            "model_path": job.model,
            "tp_size": job.tp,
            "load_format": "dummy" if job.random_weights else "auto",
            "skip_tokenizer_init": True,
            "enable_multimodal": False,
            "disable_radix_cache": True,
            "max_running_requests": max(*job.requests, 32),
            "log_level": "info",
        } | job.options
        overrides = options.get(_OVERRIDES, {})
        model = _model_config(options, overrides)
        self.vocabulary: int = model.vocab_size
        self.context = context_within(job, options.get("context_length") or model.context_len)
        options.setdefault("context_length", self.context + MAX_NEW_TOKENS)
        options.setdefault("chunked_prefill_size", max(self.context, 8 * options["max_running_requests"]))
        options.setdefault("max_prefill_tokens", max(options["chunked_prefill_size"], 2 * self.context))
        if not any(name.startswith("cuda_graph") and not name.endswith("prefill") for name in options):
            options["cuda_graph_bs_decode"] = list(job.requests)
        options[_OVERRIDES] = json.dumps(with_layers(overrides, model, job.layers) if job.layers else overrides)
        layers = job.layers or model.hf_text_config.num_hidden_layers
        run = functools.partial(scheduler.run, layers if job.random_weights else None)
        self._folder = tempfile.TemporaryDirectory()
        self.engine = type("Engine", (Engine,), {"run_scheduler_process_func": staticmethod(run)})(**options)
        # Experts are taken only if their winners reach the largest batch.
        served = {"chunked_prefill_size": options["chunked_prefill_size"]} | ({"tp_size": job.tp} if job.tp > 1 else {})
        # A switch of SGLang's has no negative form.
        served |= {name: value for name, value in job.options.items() if value is not False}
        self._serve = ["sglang", "serve", "--model-path", job.model, *flags(served)]

    def describe(self) -> dict[str, Any]:
        return {"version": sglang.__version__, "serve": self._serve, **self._ask("describe")}

    def generate(self, prompts: Prompts, count: int) -> Generation:
        """The scheduler times the steps. `perf_counter` is one clock for all of a machine's processes."""
        start = time.perf_counter()
        outputs = self._run(prompts, count, temperature=1.0)  # Greedy decoding falls into loops.
        steps = [(end - start, requests) for end, requests in self._ask("steps") if end > start]
        return Generation(steps, [output["output_ids"][-count:] for output in outputs])

    def prompt_logprobs(self, prompts: Prompts, count: int) -> list[list[float]]:
        starts = [len(prompt) - count - 1 for prompt in prompts]
        outputs = self._run(prompts, 1, return_logprob=True, logprob_start_len=starts)
        return [
            [_number(entry) for entry in output["meta_info"]["input_token_logprobs"][-count:]] for output in outputs
        ]

    def repeat_logprobs(self, prompts: Prompts, tokens: Sequence[int], count: int) -> list[list[float]]:
        # The scheduler makes a request generate the token that it asks about.
        outputs = self._run(prompts, count, return_logprob=True, token_ids_logprob=[[token] for token in tokens])
        return [[_number(step[0]) for step in output["meta_info"]["output_token_ids_logprobs"]] for output in outputs]

    def profile(self, prompts: Prompts, steps: int) -> list[tuple[str, int, int]]:
        """Even a prompt of one token has a prefill here."""
        decodes = steps if steps > 1 else 0
        self._ask("start_profile", decodes=decodes)
        self.generate(prompts, decodes + 1)
        return [(name, start, duration) for name, start, duration in self._ask("stop_profile")]

    def routes(self, prompts: Prompts) -> dict[str, Any] | None:
        self._ask("watch_routes", rows=[end - 1 for end in itertools.accumulate(map(len, prompts))])
        self.generate(prompts, 1)
        routes: dict[str, Any] = self._ask("stop_watching")
        return routes if routes["chosen"] else None

    @contextlib.contextmanager
    def recording(self, variables: Mapping[str, str]) -> Iterator[None]:
        self._ask("start_recording", variables=dict(variables))
        yield
        self._ask("stop_watching")

    def close(self) -> None:
        self.engine.shutdown()
        self._folder.cleanup()

    def _ask(self, method: str, **arguments: object) -> Any:
        """Calls every scheduler. SGLang returns no result, so the first rank leaves its own in a file."""
        answer = Path(self._folder.name, "answer.json")
        call = functools.partial(
            self.engine.collective_rpc, scheduler.METHOD, question=method, arguments=arguments, answer=str(answer)
        )
        if hasattr(self.engine, "send_to_rpc"):
            # 0.5.17 waits on this socket, while only its event loop hears that a scheduler has died.
            self.engine.loop.run_until_complete(asyncio.to_thread(call))
        else:
            call()
        return json.loads(answer.read_bytes())

    def _run(self, prompts: Prompts, count: int, temperature: float = 0.0, **options: Any) -> list[Any]:
        """SGLang sends a list of token ids as one message, so that they start as one batch."""
        sampling = {"max_new_tokens": count, "temperature": temperature, "ignore_eos": True}
        outputs: list[Any] = self.engine.generate(
            input_ids=list(map(list, prompts)), sampling_params=sampling, **options
        )
        return outputs


def _number(entry: Sequence[Any]) -> float:
    return float("nan") if entry[0] is None else float(entry[0])


def _model_config(options: dict[str, Any], overrides: dict[str, Any]) -> Any:
    known = getattr(ServerArgs, "__struct_fields__", None) or ServerArgs.__dataclass_fields__
    if strange := [name for name in options if name not in known]:
        raise InputError(f"SGLang has no option {strange[0]}. Name it as `ServerArgs` does, as in mem_fraction_static")
    try:
        trusts = options.get("trust_remote_code", False)
        return ModelConfig(options["model_path"], trust_remote_code=trusts, model_override_args=json.dumps(overrides))
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"SGLang refuses the model: {error}") from error
