"""A Hugging Face `config.json`, read by what its keys mean. Several names for one thing must agree."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from kernelpick.core.errors import InputError, show

MAX_LAYERS = 4096
_MAX_SIZE = 2**24
# What a size that shapes a layer is called. One that nothing has read is reported.
_SHAPING = re.compile(
    r"expert|moe|mamba|ssm|latent|lora_rank|heads|head_dim|intermediate|ffn|per_layer|_layer_(period|step|indices)"
    r"|^hidden_size|^num_hidden_layers|^vocab_size"
)
_SCALAR = re.compile(r"scal|factor|coef|limit|theta")
T = TypeVar("T")


class Config:
    """Each getter takes all the names that a key goes by. Null and empty text are the same as absent."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.given = values
        self._prefix = prefix
        self._values: dict[str, Any] = {}
        self._implied: Mapping[str, Any] = {}
        self._read: set[str] = set()
        for spelled, value in values.items():
            key = spelled.strip().lower()
            if key in self._values:
                raise InputError(f"{show(prefix + key)} is given twice; keep one")
            if value is not None and value != "":
                self._values[key] = value

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def _get(self, names: tuple[str, ...], convert: Callable[[Any], T | None], valid: str) -> T | None:
        self._read.update(names)
        found: dict[str, T] = {}
        for name in filter(self.__contains__, names):
            if (value := convert(self._values[name])) is None:
                raise InputError(f"{self._prefix}{name} must be {valid}, got {show(self._values[name])}")
            found[name] = value
        implied = (convert(self._implied[name]) for name in names if name in self._implied)
        first = next(iter(found.values()) if found else implied, None)
        if any(value != first for value in found.values()):
            pairs = " and ".join(f"{self._prefix}{name} is {show(value)}" for name, value in found.items())
            raise InputError(f"{pairs}, but they name the same thing. Keep the right one")
        return first

    def imply(self, values: Mapping[str, Any]) -> None:
        """These answer for keys that are absent."""
        self._implied = values

    def size(self, *names: str) -> int:
        """Zero if it is absent. It may be given once for each layer, if it is the same for all."""
        return self._get(names, _uniform_size, f"a whole number from 0 to {_MAX_SIZE}") or 0

    def need(self, *names: str) -> int:
        if size := self.size(*names):
            return size
        others = f" (or {', '.join(names[1:])})" if names[1:] else ""
        words = {word.rstrip("s") for name in names for word in name.split("_")} - {"num", "n", "size", "per", "moe"}
        alike = [key for key in self.unread() if words & {word.rstrip("s") for word in key.split("_")}]
        hint = f". Plan has not placed {', '.join(map(show, alike[:5]))}, which may hold it" if alike else ""
        raise InputError(f"{self._prefix}{names[0]}{others} is missing or 0; add it{hint}")

    def number(self, *names: str) -> float | None:
        return self._get(names, _number, "a number")

    def flag(self, *names: str) -> bool | None:
        return self._get(names, _flag, "true or false")

    def first_flag(self, *names: str) -> bool | None:
        """Of keys that may differ, the first that is given."""
        flags = (self.flag(name) for name in sorted(names, key=lambda name: name not in self))
        return next((flag for flag in flags if flag is not None), None)

    def word(self, *names: str) -> str | None:
        return self._get(names, _name, "a plain name")

    def words(self, *names: str) -> list[str] | None:
        return self._get(names, lambda value: _each(_word, value), "a list of names")

    def nested_words(self, *names: str) -> list[str] | None:
        """A list among them counts as its items."""
        return self._get(names, lambda value: _each(_word, _flat(value)), "a list of names")

    def text(self, *names: str) -> str | None:
        return self._get(names, lambda value: value.strip() if isinstance(value, str) else None, "text")

    def sizes(self, *names: str) -> list[int] | None:
        return self._get(names, lambda value: _each(_size, value), "a list of whole numbers")

    def numbers(self, *names: str) -> list[float] | None:
        """A null among them is 0."""
        return self._get(names, lambda value: _each(lambda item: _number(item or 0), value), "a list of numbers")

    def section(self, *names: str) -> Config | None:
        values = self._get(names, lambda value: value if isinstance(value, dict) else None, "an object")
        return Config(values, f"{self._prefix}{next(filter(self.__contains__, names))}.") if values else None

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def unread(self) -> list[str]:
        return [
            self._prefix + key[:80]
            for key, value in self._values.items()
            if key not in self._read and _SHAPING.search(key) and not _SCALAR.search(key) and _has_sizes(value)
        ]

    def unread_collections(self) -> list[str]:
        unread = (key for key, value in self._values.items() if isinstance(value, dict | list) and value)
        return [self._prefix + key[:80] for key in unread if key not in self._read]


def _flat(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [item for some in value for item in (some if isinstance(some, list) else [some])]


def _has_sizes(value: Any) -> bool:
    return bool(value) if isinstance(value, dict) else max(_each(_size, value) or [0]) > 1


def _uniform_size(value: Any) -> int | None:
    sizes = set(map(_size, value if isinstance(value, list) else [value]))
    return sizes.pop() if len(sizes) == 1 else None


def _size(value: Any) -> int | None:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}", value.strip()):
        value = int(value)
    is_whole = type(value) in (int, float) and 0 <= value <= _MAX_SIZE and value == int(value)
    return int(value) if is_whole else None


def _number(value: Any) -> float | None:
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]{1,9}(\.[0-9]{1,20})?", value.strip()):
        value = float(value)
    return float(value) if type(value) in (int, float) and abs(value) < 1e38 else None


def _flag(value: Any) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(_word(str(value)) or "")


def _word(value: Any) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def _name(value: Any) -> str | None:
    word = _word(value)
    return word if word and re.fullmatch(r"[a-z0-9_.+-]{0,79}[a-z0-9_]", word) else None


def _each(convert: Callable[[Any], T | None], value: Any) -> list[T] | None:
    """Of a list, or of text with commas. Anything else is a list of one."""
    if isinstance(value, str):
        value = [value] if value.startswith("re:") else [item for item in value.split(",") if item.strip()]
    items = [convert(item) for item in (value if isinstance(value, list) else [value])]
    return None if None in items else [item for item in items if item is not None]
