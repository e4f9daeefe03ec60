"""The command line without a new interpreter, for tests that run many quick commands."""

import contextlib
import io
import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from kernelpick.cli.app import main


def run(*arguments, status=0):
    with (
        mock.patch.object(sys, "argv", ["kernelpick", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as end,
    ):
        main()
    assert end.value.code == status, out.getvalue() + err.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)
