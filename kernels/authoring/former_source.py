"""The source hashes of release 0.1.0, under which users have stored winners. Nothing here may change.

Such a winner is current for as long as this hash of its variant is the same, or until it is tuned again.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, ModuleType
from typing import Any

from kernelpick.kernels.authoring.launch import Kernel

_NOT_FOLLOWED = ("torch", "triton", "numpy", "kernelpick.core", "kernelpick.kernels.authoring.launch")
# By their present hashes. For the built-in ops it is known which contract went with each.
_BUILT_IN = {
    "8bdbf9967fff2a4f.07944d66": "408359a130de6191", "4e078287569f7fbb.07944d66": "0df1dd5839fbc20f",
    "47e139f540666b4f.9ee60eff": "56ac635835237132", "761539852908a342.9ee60eff": "92600215c3382cea",
    "a76d6c5cfe0586a7.ddccff8a": "150e81108f12e46c", "91a40736ba892baf.ddccff8a": "f5e6e290c30c6f47",
    "cb85d287472b956b.ddccff8a": "32e08e986b27a07e", "04f61c516342fba8.25867d01": "9df1c8aba168924d",
    "dfcc537065d84f3f.25867d01": "c7449a1da0e8b160", "456c81a919cf4063.25867d01": "e5bbf322d0239194",
    "dd1c463f2e228e3a.5cf3a3d3": "481a73ea8c31e288", "62352e300464088d.5cf3a3d3": "edcf265cc32d132c",
    "e7210d7b0763f3b7.7b6078be": "ef32d3a35cb9841d", "c7ada7f789e2b570.7b6078be": "a3f24a682b79a0c6",
    "4dd1e1023ea06d0f.49d991bb": "267aaaa481a420ca", "7ce3debcbace8ddd.49d991bb": "a61101f1aab63f30",
    "31d05f029475f120.49d991bb": "c671e214290b65e4", "b42ae20a6b3ab565.49d991bb": "ccf189030675e136",
    "32e0484132680d1c.14775590": "da169863612e66f0", "30faec205b7dbc16.14775590": "a47eabb73a6625d9",
    "93cced292ec749f4.14775590": "09ea0000f7fb0685", "430c26b24c933b7a.14775590": "e8834183de01ffc3",
    "07799f3def88bc03.85338a86": "69a54ab3a48f1362", "867073cd222d65bb.85338a86": "7fb59e145d8d7c47",
    "7d4f36e754e0b9bf.85338a86": "1af20d4d25a476aa", "d4880b9c61b3e8b5.8b95f37f": "7df64e5836822ea2",
    "caed47155e6c2fc7.8b95f37f": "ff7527d46ae9b524", "98d10b637401be70.8b95f37f": "e55a2390fb19ffb1",
    "5b8f187efb2454d9.b7c5d861": "8687c0a0bb274883", "e4774879b63997ae.b7c5d861": "9d32a36df61e396c",
    "39a0da9dc0082769.b7c5d861": "c9f868e79d20c416", "4805cfe6228d2227.b7c5d861": "4b806f47484ff934",
    "b0d9fb95f55daf9a.b7c5d861": "cf66e649a6942bc6", "03b397a1aed6dc53.b7c5d861": "419cebe74266e497",
    "92e91073d0d44cd0.7e25b2f8": "ac27be84ffd81c09", "15a4c3b94b869a94.7e25b2f8": "0f620052dbf7f347",
    "df942391d01d708f.f768cb13": "0b472608cf59c3d5", "01048c59eb45dd00.f768cb13": "9e501009da0e7b29",
    "ec3a5078b3aab264.f768cb13": "4db15987b113f737", "ce136f9fbedd9dee.c26863cf": "f07a286872571cce",
    "bd9b1f9a7a3004b6.c26863cf": "24aeb4bc96010c90",
}  # fmt: skip


def former_source_of(run: Callable[..., None], inputs: Callable[..., Any], source: str) -> str:
    """For the variant whose hash is now `source`, of the op that has these `inputs`. Empty if it had none."""
    if str(getattr(getattr(inputs, "func", inputs), "__module__", "")).startswith("kernelpick.kernels."):
        return _BUILT_IN.get(source, "")
    return _hashed(set(), [("run", run)])


def former_kernel_source_of(function: Any, helpers: Sequence[Any]) -> str:
    text = _text(function)
    if found := re.search(r"^( *@[\w.]*\bjit\b.*\n(?:(?! *@).*\n)*?)? *def ", text, re.MULTILINE):
        text = text[found.start() :]
    return _hashed({text}, [*_free_names(function), *(("helper", helper) for helper in helpers)])


def _hashed(texts: set[str], pending: list[tuple[str, Any]]) -> str:
    seen: dict[int, Any] = {}
    while pending:
        name, item = pending.pop()
        if _is_constant(item):
            texts.add(f"{name} = {item!r}")
        elif id(item) not in seen:
            seen[id(item)] = item
            pending += _reached(name, item, texts)
    return hashlib.sha256("\n".join(sorted(texts)).encode()).hexdigest()[:16]


def _is_constant(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_constant, item))
    return isinstance(item, int | float | str) or type(item).__name__ in ("constexpr", "dtype")


def _is_triton_kernel(item: Any) -> bool:
    return type(item).__module__.startswith("triton.runtime") and hasattr(item, "fn")


def _is_followed(module: str | None) -> bool:
    return not any(f"{module}.".startswith(f"{prefix}.") for prefix in (*_NOT_FOLLOWED, *sys.stdlib_module_names))


def _reached(name: str, item: Any, texts: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(item, Kernel) or _is_triton_kernel(item):
        yield name, item.fn
    elif isinstance(item, functools.partial):
        yield from ((name, item.func), *item.keywords.items(), *((f"{name}[{i}]", a) for i, a in enumerate(item.args)))
    elif inspect.isfunction(item):
        if _is_followed(item.__module__):
            texts.add(_text(item))
            yield from _free_names(item)
    elif inspect.ismethod(item):
        yield name, item.__func__
    elif callable(item) and not inspect.isclass(item):
        yield name, getattr(item, "__wrapped__", type(item).__call__)


def _text(function: Any) -> str:
    try:
        lines = inspect.getsource(function).splitlines()
    except OSError:  # Typed at a prompt, so there is no file to read.
        return function.__code__.co_code.hex()  # type: ignore[no-any-return]
    return "\n".join(line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith("#"))


def _names_in(code: CodeType) -> set[str]:
    nested = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)


def _free_names(function: Any) -> Iterator[tuple[str, Any]]:
    names = _names_in(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The name is not bound yet.
            found[name] = cell.cell_contents
    for name, value in found.items():
        if not isinstance(value, ModuleType):
            yield name, value
        elif _is_followed(value.__name__):
            yield from ((member, vars(value)[member]) for member in names if member in vars(value))
