"""The ops on whole tensors, from their text form to their results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rudac.errors import CompileError
from rudac.ir.interpret.interpreter import interpret
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text

PROGRAM = """\
program "all" (%0: buffer<f32>, %1: i64) {
  %2 = constant <data = "0000803f00000040"> : buffer<f32>
  %3 = view %2, bool(true), i64(0), i64(1), %1, i64(7), i64(1) : view<f32, 2>
  %4 = view %0, bool(true), i64(0), i64(2), i64(2), i64(2), i64(1) : view<f32, 2>
  tensor_map %4, %4, %3 (%5: i64, %6: i64, %7: f32, %8: f32) {
    %9 = cast %5 : f32
    %10 = fma %7, %8, %9 : f32
    yield %10
  }
  %11 = alloc i64(10) : buffer<f32>
  %12 = view %11, bool(true), i64(0), i64(2), i64(1), i64(1), i64(1) : view<f32, 2>
  tensor_reduce %12, %4 <kind = "mul", axes = [1]>
  %13 = view %11, bool(true), i64(2), i64(2), i64(2), i64(2), i64(1) : view<f32, 2>
  tensor_scan %13, %4 <kind = "add", axis = 0>
  %14 = view %11, bool(true), i64(6), i64(2), i64(2), i64(2), i64(1) : view<f32, 2>
  tensor_matmul %14, %4, %13
  yield %12, %13, %14
}
"""


def test_the_text_form_reads_back():
    assert to_text(parse(PROGRAM)) == PROGRAM


@pytest.mark.parametrize("width", [1, 2])
def test_each_op_computes_what_numpy_does(width):
    x = np.float32([[3, -1], [2, 5]])
    mapped = x * np.float32([1, 2])[:width] + [[0], [1]]
    products, sums, matrix = interpret(parse(PROGRAM), [x.reshape(-1), np.int64(width)])
    assert_array_equal(x, mapped)
    assert_array_equal(products, mapped.prod(1, keepdims=True))
    assert_array_equal(sums, mapped.cumsum(0))
    assert_array_equal(matrix, mapped @ mapped.cumsum(0))


@pytest.mark.parametrize(
    ("old", "new", "op"),
    [
        ("00000040", "000040", "constant"),
        ("00000040", "0000004g", "constant"),
        ("yield %10", "yield %5", "tensor_map"),
        ("%4, %4, %3", "%4, %3", "tensor_map"),
        ("cast %5 : f32", "cube_pos : i64", "cube_pos"),
        ("axes = [1]", "axes = [1, 0]", "tensor_reduce"),
        ("axes = [1]", "axes = []", "tensor_reduce"),
        ('"mul"', '"argmax"', "tensor_reduce"),
        ("axis = 0", "axis = 2", "tensor_scan"),
        ("%14, %4, %13", "%14, %4, %11", "tensor_matmul"),
    ],
)
def test_the_verifier_refuses(old, new, op):
    with pytest.raises(CompileError, match=f"invalid IR: '{op}'"):
        parse(PROGRAM.replace(old, new))
