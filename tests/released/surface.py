"""The public surface: `python -m tests.released.surface` prints it."""

import importlib
import inspect
import json
import tempfile

import typer

from kernelpick.cli.app import app
from kernelpick.service import create_app

PACKAGES = ("core", "resolver", "kernels", "tuner", "engines", "service")


def _parameters(function):
    """Each one's place, or None for a keyword; and its default's text, or None if it is required."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}

    def default(p):
        if p.default is p.empty:
            return "" if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) else None
        return repr(p.default) if isinstance(p.default, int | float | str | tuple | None) else ""

    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return {
        stars.get(p.kind, p.name): [at if p.kind < p.VAR_POSITIONAL else None, default(p)]
        for at, p in enumerate(listed)
    }


def _names():
    for package in PACKAGES:
        module = importlib.import_module(f"kernelpick.{package}")
        for name in module.__all__:
            yield f"{package}.{name}", _parameters(item := getattr(module, name))
            for member in vars(item) if inspect.isclass(item) else ():
                if not member.startswith(("_", "model_")):
                    yield f"{package}.{name}.{member}", _parameters(getattr(item, member))


def _commands(command, name):
    places = {p.name: at for at, p in enumerate(p for p in command.params if p.param_type_name == "argument")}
    yield (
        name,
        {
            f"argument {places[p.name]}" if p.name in places else flag: [None, None if p.required else ""]
            for p in command.params
            for flag in (*p.opts, *p.secondary_opts)
        },
    )
    for word, each in getattr(command, "commands", {}).items():
        yield from _commands(each, f"{name} {word}")


def _routes():
    with tempfile.TemporaryDirectory() as folder:
        paths = create_app(f"{folder}/empty.db").openapi()["paths"]
    for path, methods in paths.items():
        for method, route in methods.items():
            given = route.get("parameters", ())
            yield f"{method.upper()} {path}", {p["name"]: [None, None if p.get("required") else ""] for p in given}


def surface():
    return dict([*_names(), *_commands(typer.main.get_command(app), "kernelpick"), *_routes()])


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(surface().items())) + "\n}")
