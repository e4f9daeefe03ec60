"""What names in users' files can do to a terminal."""

import io
import sys

from kernelpick.cli.common import Escaping, console, table
from tests.support.engine_files import GEMM, GEMM_FILE, GEMM_HEADER, gemm_row, write
from tests.support.harness import run

PLANTED, ESCAPED = "\x1b]0;x\x07\r\x9b2J\u202e", r"\x1b]0;x\x07\r\x9b2J\u202e"


def test_names_from_files_are_printed_as_escapes(tmp_path, db):
    rows = GEMM_HEADER, gemm_row(16).replace("tile", "tile\x9b2J"), gemm_row("many")
    file = write(tmp_path / f"{PLANTED}_{GEMM_FILE}", "\n".join(rows))
    imported = run("import", file, "--db", db)
    assert ESCAPED in imported.stdout + imported.stderr
    assert r"tile\x9b2J" in run("resolve", GEMM, "--target", "gfx950", "tokens=16", "N=512", "K=64", "--db", db).stdout
    assert ESCAPED in run("tune", PLANTED, status=2).stderr


def test_a_table_keeps_its_own_styles_and_obeys_none_in_its_cells(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", Escaping(sent := io.StringIO()))
    (grid := table("name")).add_row("é\x1b[2J\x9b")
    console().print(grid, "\x1b]0;")
    assert "\x1b[1m" in sent.getvalue()
    assert not any(planted in sent.getvalue() for planted in ("\x1b[2J", "\x9b", "\x1b]"))
