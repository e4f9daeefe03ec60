"""Campaigns: what to tune and for how long, from a file or from Python."""

from __future__ import annotations

import os
import re
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field

from kernelpick.core import validation
from kernelpick.core.errors import InputError, show
from kernelpick.core.spec.fields import MAX_SIZE
from kernelpick.core.text import plural
from kernelpick.tuner.campaign.limits import MAX_BYTES, MAX_NAME, MAX_SIZES, MAX_WORKLOADS, TIMEOUT_S
from kernelpick.tuner.campaign.yaml_file import read_yaml

_MAX_SECONDS = 30 * 86400
_UNITS_S = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(ms|sec|s|min|m|h) ?")
_NUMBER = re.compile(r"(?:0|[1-9][0-9]{0,17})((?:\.[0-9]{1,17})?(?:[eE][-+]?[0-9]{1,2})?)")
_GROUPED = re.compile(r"(?<![0-9])[0-9]{1,3}[,\s][0-9]{3}(?![0-9])")


def parse_duration(value: object) -> float:
    """Seconds, from a number of seconds or from text such as `90s`, `5m` or `1h30m`."""
    seconds: float = 0
    if isinstance(value, str):
        text = value.strip().lower()[:64]
        text += "s" if text.replace(".", "", 1).isdigit() else ""
        if not _AMOUNT.sub("", text):
            seconds = sum(float(amount) * _UNITS_S[unit] for amount, unit in _AMOUNT.findall(text))
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    if not 0 < seconds <= _MAX_SECONDS:
        raise InputError(f"{show(value)} is not a duration above zero and within 30 days; write it as 90s, 5m or 1h30m")
    return float(seconds)


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, list | tuple | range) else [value]


Seconds = Annotated[float | str, BeforeValidator(parse_duration)]
SamplerName = Literal["surrogate", "tpe", "random", "grid"]


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)


class Workload(_Model):
    """One family of one op, and the token counts to tune it at.

    Attributes:
        shape: The op's fields, without `tokens`. Those with defaults may be left out.
        weight: How often the workload is called, relative to others: one number, or one for each token count.
        variants: Searches only these. The default, the incumbent and PyTorch are always timed.
        space: Narrows parameters to some of their values.
    """

    op: str
    shape: dict[str, Any] = {}
    tokens: Annotated[
        list[Annotated[int, Field(ge=1, le=MAX_SIZE)]],
        Field(min_length=1, max_length=MAX_SIZES),
        BeforeValidator(_as_list),
    ]
    weight: Annotated[list[Annotated[float, Field(gt=0, le=1e15)]], BeforeValidator(_as_list)] = [1.0]
    variants: Annotated[list[str], Field(min_length=1)] | None = None
    space: dict[str, Annotated[list[Any], Field(min_length=1), BeforeValidator(_as_list)]] = {}

    @pydantic.model_validator(mode="after")
    def _weights_match(self) -> Self:
        if len(self.weight) not in (1, len(self.tokens)):
            sizes = plural(len(self.tokens), "token count")
            raise InputError(f"{len(self.weight)} weights for {sizes}; give one, or one each")
        return self


class Campaign(_Model):
    """A resumable tuning run.

    >>> workload = Workload(op="router_projection", shape={"hidden": 7168, "experts": 896}, tokens=[1, 8, 16])
    >>> Campaign(name="kimi-k3-router", budget="5m", workloads=[workload]).budget_s
    300.0

    Attributes:
        budget: The most time that one run may take. It ends sooner when the search has settled.
        timeout: The most time that one candidate may take to compile, or to run at one size.
        warm_start: Whether results for other families, targets and toolchains guide the search.
        patience: A size is settled after this many proposals in a row without a gain of 2%. By default a tenth
            of its candidates, from 12 to 32.
    """

    name: Annotated[str, Field(min_length=1, max_length=MAX_NAME)] = "campaign"
    budget: Seconds = 300.0
    timeout: Seconds = TIMEOUT_S
    sampler: SamplerName = "surrogate"
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    warm_start: bool = True
    patience: Annotated[int, Field(ge=1)] | None = None
    workloads: Annotated[list[Workload], Field(min_length=1, max_length=MAX_WORKLOADS)]

    @property
    def budget_s(self) -> float:
        return float(self.budget)

    @property
    def timeout_s(self) -> float:
        return float(self.timeout)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a YAML file. A bare name that is no file is one of the campaigns that come with the package."""
        file = Path(path)
        folder = resources.files("kernelpick.configs").joinpath("campaigns")
        shipped = {entry.name[:-5]: entry for entry in folder.iterdir() if entry.name.endswith(".yaml")}
        try:
            with (shipped[str(path)] if str(path) in shipped and not file.is_file() else file).open("rb") as stream:
                document = read_yaml(stream.read(MAX_BYTES + 1), str(path))
        except OSError as error:
            raise InputError(
                f"cannot read the campaign {path}: {error.strerror}. "
                f"Name a YAML file, the folder of a finished recording, or one of: {', '.join(sorted(shipped))}"
            ) from None
        if not isinstance(document, dict):
            raise InputError(f"{path} must hold a mapping with name, budget and workloads, got {show(document)}")
        if "workloads" not in document and {"architectures", "model_type"} & document.keys():
            raise InputError(f"{path} is a model's config. Make a campaign of it: kernelpick plan {path} -o model.yaml")
        try:
            return cls.model_validate({"name": file.stem[:MAX_NAME]} | _tidy(document, cls))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except pydantic.ValidationError as error:
            raise InputError(f"{path}: {_explain(error)}") from None


def _tidy(document: dict[Any, Any], model: type[_Model]) -> dict[Any, Any]:
    """A file's keys in any letter case, and its numbers in quotes. What is not understood is left to be refused."""
    tidy: dict[Any, Any] = {}
    for spelled, value in document.items():
        key = re.sub(r"[ -]", "_", str(spelled).strip().lower())
        key = key if key in model.model_fields else spelled
        if key in tidy:
            raise InputError(f"{show(key)} is given twice; keep one")
        if key == "workloads" and isinstance(value, list):
            value = [_tidy(item, Workload) if isinstance(item, dict) else item for item in value]
        elif key == "tokens":
            value = [size for item in (value if isinstance(value, list) else [value]) for size in _sizes(item)]
        elif key in ("weight", "seed", "patience"):
            value = list(map(_number, value)) if isinstance(value, list) else _number(value)
        elif key in ("sampler", "warm_start") and isinstance(value, str):
            value = {"true": True, "false": False}.get(value.strip().lower(), value.strip().lower())
        elif key == "name" and type(value) is int:
            value = str(value)
        tidy[key] = value
    return tidy


def _number(value: object) -> object:
    if not isinstance(value, str) or not (parts := _NUMBER.fullmatch(value.strip())):
        return value
    return float(value) if parts[1] else int(value)


def _sizes(value: object) -> list[object]:
    """Text such as `1, 8; 16` is a list."""
    if not isinstance(value, str):
        return [value]
    if _GROUPED.search(value):
        raise InputError(
            f"tokens: {show(value)} is ambiguous. Write a list as [16, 384], and a number with no separator, as 16384"
        )
    sizes = [_number(word) for word in re.split(r"[,;|\s]+", value.strip().rstrip(",;"))]
    return sizes if all(isinstance(size, int) for size in sizes) else [value]


def _explain(error: pydantic.ValidationError) -> str:
    problem = validation.first_problem(error.errors())
    place = problem["loc"]
    where = validation.path_of(place)
    if problem["type"] == "invalid_key":
        return f"the key {show(problem['input'])} is not a name. Check the indentation and the colons around it"
    if problem["type"] == "value_error":
        return f"{where}: {problem['ctx']['error']}"
    if problem["type"] == "model_type":
        return f"{where} must be a mapping with op, shape and tokens, got {show(problem['input'])}"
    return validation.explain(problem, place, (Campaign if len(place) == 1 else Workload).model_fields)
