"""An index that is out of range is in the error, with the user's line, on every device."""

import re
from pathlib import Path

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32, i64
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Program, Type, Value, constant
from rudac.ir.interpret.interpreter import interpret
from rudac.ir.transforms.lifting import lift
from rudac.ir.verify import verify
from tests.support.devices import present
from tests.support.stock_iree import run_module


@pytest.fixture(params=["interpret", "cpu", "vulkan", "cuda", "cuda:sm_80"])
def everywhere(request):
    return present(request.param)


@rd.program
def look_up(table: Tensor[f32], ids: Tensor[i64]) -> Tensor[f32]:
    return table[ids]


@rd.program
def embed(out: Mut[Tensor[f32]], a: Tensor[f32], b: Tensor[f32], ids: Tensor[i64], row: int) -> None:
    out[0] = 1
    first = look_up(a, ids[0])
    second = look_up(b, ids[1])
    out[row] = first + second


def arguments(row=1, columns=3000):
    a, b = np.arange(50, dtype=np.float32), np.arange(70, dtype=np.float32)
    return np.zeros((2, columns), np.float32), a, b, np.ones((2, 3000), np.int64), row


def failure(kind, call, *args, **options):
    """The message, and the lines that led to it from the outermost."""
    with pytest.raises(kind) as caught:
        call(*args, **options)
    lines, location = [], caught.value.location
    while location:
        assert Path(location.file).name == Path(__file__).name
        lines.insert(0, location.text.strip())
        location = location.caller
    return caught.value.message, lines


def assert_reports_indices(call, **options):
    for row in 2, -3, -(2**40):
        out, *others = arguments(row)
        message, lines = failure(rd.ArgumentError, call, out, *others, **options)
        assert message == f"index {row} is out of range for size 2, on axis 0 of 'out'"
        assert lines == ["out[row] = first + second"] and not out.any()

    for which, index, size, line in (0, 50, 50, "first = look_up(a, ids[0])"), (1, -(2**40), 70, "second = "):
        out, a, b, ids, row = arguments()
        ids[which, 1234] = index
        message, (outer, inner) = failure(rd.KernelFault, call, out, a, b, ids, row, **options)
        assert message.startswith(f"index {index} is out of range for size {size}, on axis 0 of ")
        assert outer.startswith(line) and inner == "return table[ids]"

    out, *others = arguments(-1)
    call(out, *others, **options)
    assert (out[0] == 1).all() and (out[1] == 2).all()


def test_an_index_is_in_the_error(everywhere):
    assert_reports_indices(embed, device=everywhere)


def test_the_index_and_the_line_belong_together_when_every_thread_faults(everywhere):
    out, a, b, ids, row = arguments()
    # The halves of an index match only each other, and its sign tells its row.
    ids[0] = np.arange(100, 3100) * (2**32 + 1)
    ids[1] = -ids[0]
    for _ in range(5):
        message, (line, _) = failure(rd.KernelFault, embed, out, a, b, ids, row, device=everywhere)
        index, size = map(int, re.match(r"index (\S+) is out of range for size (\d+)", message).groups())
        assert index in ids and (size, line[:5]) == ((50, "first") if index > 0 else (70, "secon"))


def test_a_check_that_is_lifted_to_tiles_shows_the_values_of_one_element():
    element = Builder(Block([Value(INDEX)]))
    (position,) = element.block.params
    is_fine = element.apply("lt", position, constant(5))
    element.emit("check", [is_fine, position, element.apply("neg", position), constant(3)], problem="{} {} {} in {}")
    element.emit("yield", [])

    kernel = Builder(Block())
    lift(kernel, element.block, [kernel.value("iota", [], Type(i64, (8,)))], (8,))
    kernel.emit("yield", [])
    host = Builder(Block())
    host.emit("launch", [constant(1)] * 3, [], [kernel.block], name="lifted")
    host.emit("yield", [])
    verify(program := Program("lifted", host.block))
    assert failure(rd.KernelFault, interpret, program, [])[0].startswith("5 -5 3 in {}")


def test_other_refusals_have_the_users_line(everywhere):
    message, lines = failure(rd.ArgumentError, embed, *arguments(columns=7), device=everywhere)
    assert "broadcast" in message and lines == ["out[row] = first + second"]


@rd.program
def gated(x: Tensor[f32], y: Tensor[f32]) -> Tensor[f32]:
    return rd.ops.sigmoid_gate(x, y)


@pytest.mark.parametrize("name", ["interpret", "cpu"])
def test_an_ops_refusal_has_only_the_users_lines(name):
    x, y = np.ones((2, 4), np.float32), np.ones((2, 5), np.float32)
    message, lines = failure(rd.ArgumentError, gated, x, y, device=name)
    assert lines == ["return rd.ops.sigmoid_gate(x, y)"]
    assert failure(rd.ArgumentError, rd.ops.sigmoid_gate, x, y, device=name) == (message, [])


def test_a_refusal_while_tracing_has_the_line():
    @rd.program
    def last() -> Tensor[f32]:
        return rd.zeros(3, f32)[5]

    message, lines = failure(rd.ArgumentError, last, device="interpret")
    assert message.startswith("index 5 is out of range for size 3") and lines == ["return rd.zeros(3, f32)[5]"]


def test_code_from_the_disk_cache_has_the_lines(monkeypatch):
    embed(*arguments())
    monkeypatch.setattr("rudac.lower.iree.compile_module", None)
    assert_reports_indices(rd.program(embed.__wrapped__))


def test_an_artifact_has_the_index_and_a_stock_runner_fails_with_the_line(tmp_path):
    specs = rd.Spec((2, "n"), f32), rd.Spec("a", f32), rd.Spec("b", f32), rd.Spec((2, "m"), i64)
    rd.compile(embed, *specs, int).save(path := tmp_path / "embed.vmfb")
    assert_reports_indices(rd.load(path))

    refused = run_module(path, "embed", *arguments(2))
    line = embed.__wrapped__.__code__.co_firstlineno + 5
    assert "INVALID_ARGUMENT" in refused and f"of 'out', at line {line} of {Path(__file__).name}" in refused
    out, a, b, ids, row = arguments()
    assert "index ? is out of range" in run_module(path, "embed", out, a, b, ids + 60, row)
