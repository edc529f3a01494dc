"""The progress line, as a terminal receives it. Each stage waits until the line shows it, so nothing here is timed."""

import os
import re
import select
import signal
import sys
import threading
import warnings

import numpy as np
import pytest

import rudac as rd
from rudac import cli
from rudac.dsl import entry
from rudac.jit import progress
from rudac.lower import iree, module, pipeline

pty = pytest.importorskip("pty")
termios = pytest.importorskip("termios")

ERASE = "\r\x1b[K"


class Terminal:
    def __init__(self):
        self._reader, writer = pty.openpty()
        self.file = open(writer, "w")
        self._received = ""

    def wait_for(self, pattern):
        while not re.search(pattern, self._received):
            assert select.select([self._reader], [], [], 60)[0], f"no {pattern!r} in {self._received!r}"
            self._received += os.read(self._reader, 4096).decode()

    def received(self):
        """All that has been written since the last time."""
        print("<end>", end="", file=self.file, flush=True)
        self.wait_for("<end>")
        received, _, self._received = self._received.partition("<end>")
        return received

    def close(self):
        self.file.close()
        os.close(self._reader)


@pytest.fixture
def open_terminal(monkeypatch, tmp_path):
    """pytest sets `sys.stderr` as a test starts, so the test itself has to open the terminal."""
    monkeypatch.setenv("RUDAC_CACHE_DIR", str(tmp_path))
    terminal = Terminal()

    def opened(delay=0):
        monkeypatch.setattr(sys, "stderr", terminal.file)
        monkeypatch.setattr(progress, "DELAY", delay)
        monkeypatch.setattr(progress, "INTERVAL", 0.01)
        return terminal

    yield opened
    monkeypatch.undo()
    terminal.close()


def run_first(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def held_up(*args, **kwargs):
        action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, held_up)


def fill(x: rd.Mut[rd.Array[rd.f32]], size: rd.Comptime[int] = 8) -> None:
    x.store(0, rd.full(size, 1.0, rd.f32))


@pytest.mark.parametrize(
    ("start", "opening"),
    [
        (lambda kernel, x: kernel(x, cubes=1), "compiling fill"),
        (lambda kernel, x: rd.compile(kernel, x), "compiling fill"),
        (lambda kernel, x: rd.autotune([{"size": 8}], seconds=0)(kernel)(x, cubes=1), "tuning fill, 1 of 1, .*"),
    ],
    ids=["call", "compile", "autotune"],
)
def test_each_stage_is_shown_and_then_erased(open_terminal, monkeypatch, start, opening):
    terminal = open_terminal()
    stages = {
        "tracing": (entry, "trace"),
        "running the passes": (pipeline, "transform"),
        "writing MLIR": (module, "emit_module"),
        "running IREE": (iree, "compile_module"),
    }
    for stage, function in stages.items():
        run_first(monkeypatch, *function, lambda stage=stage: terminal.wait_for(rf"rudac: \d+ s, {opening}, {stage}"))
    start(rd.launch(fill), np.zeros(8, np.float32))
    received = terminal.received()
    assert all(stage in received for stage in stages)
    assert received.endswith(ERASE) and "\n" not in received


def test_ctrl_c_erases_the_line_before_the_command_reports_it(open_terminal, monkeypatch, tmp_path):
    terminal = open_terminal()

    def interrupt():
        terminal.wait_for("compiling copied, running IREE")
        # A shell's background job ignores the signal itself.
        signal.default_int_handler(signal.SIGINT, None)

    run_first(monkeypatch, iree, "compile_module", interrupt)
    source = tmp_path / "interrupted.py"
    source.write_text("import rudac as rd\n@rd.launch\ndef copied(x: rd.Mut[rd.Array[rd.f32]]):\n    x[0] = x[1]\n")
    assert cli.main(["compile", f"{source}:copied", "4xf32", "--emit", "mlir"]) == 130
    assert terminal.received().endswith(f"{ERASE}rudac: interrupted\r\n")


def test_an_error_erases_the_line(open_terminal, monkeypatch):
    terminal = open_terminal()
    run_first(monkeypatch, entry, "trace", lambda: terminal.wait_for("tracing"))
    with pytest.raises(rd.CompileError):
        rd.launch(fill)(np.zeros(8, np.float32), -1, cubes=1)
    assert terminal.received().endswith(ERASE)


def test_short_work_shows_nothing(open_terminal):
    terminal = open_terminal(delay=3600)
    rd.launch(fill)(np.zeros(8, np.float32), cubes=1, device="interpret")
    assert terminal.received() == ""


@pytest.mark.parametrize("stderr", ["file", None])
def test_without_a_terminal_nothing_draws(monkeypatch, tmp_path, stderr):
    with open(tmp_path / "log", "w") as log:
        monkeypatch.setattr(sys, "stderr", stderr and log)
        before = set(threading.enumerate())
        with progress.showing("work"):
            assert set(threading.enumerate()) <= before


def test_the_line_fits_the_terminal_and_has_no_control_characters(open_terminal):
    terminal = open_terminal()
    termios.tcsetwinsize(terminal.file, (24, 30))
    with progress.showing("a\n\x1b\u5b57" * 20):
        terminal.wait_for("rudac")
    lines = terminal.received().split(ERASE)
    assert max(map(len, lines)) == 29 and all(line.isascii() and line.isprintable() for line in lines)


def test_threads_share_the_line(open_terminal):
    terminal = open_terminal()
    may_end = threading.Event()

    def work():
        with progress.showing("second"):
            may_end.wait(60)

    thread = threading.Thread(target=work)
    with progress.showing("first"):
        thread.start()
        terminal.wait_for(r"first \(and 1 more\)")
    terminal.wait_for("s, second")
    may_end.set()
    thread.join()
    assert terminal.received().endswith(ERASE)


def test_a_forked_child_has_a_line_of_its_own(open_terminal):
    terminal = open_terminal()
    reader, writer = os.pipe()
    with progress.showing("parent"), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        terminal.wait_for("parent")
        if (child := os.fork()) == 0:
            try:
                with progress.showing("child"):
                    select.select([reader], [], [], 60)
            finally:
                os._exit(0)
        terminal.wait_for(r"rudac: \d+ s, child")
        os.write(writer, b".")
        assert os.waitpid(child, 0) == (child, 0)
    os.close(reader)
    os.close(writer)
    assert terminal.received().endswith(ERASE)
