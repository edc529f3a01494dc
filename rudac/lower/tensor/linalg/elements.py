"""The scalar code inside loop nests: the region of a map, and the rules that combine and convert elements."""

import operator
from collections.abc import Callable, Mapping

from rudac.ir.accessors import Access, View
from rudac.ir.core import SCALARS, Block, Op, Value
from rudac.ir.dtypes import F32, I32, DType, accumulator
from rudac.ir.ops import DIVISIONS, ELEMENTWISE
from rudac.lower.dispatch import NO_FAULT
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.emitter import Emitter
from rudac.lower.tensor.linalg.tensors import Tensor
from rudac.lower.tensor.linalg.views import Reader, Views

#: The functions that IREE computes well for f32. For all others, `lower/mlir` spells out a polynomial.
_STANDARD_MATHS = frozenset({"exp", "tanh", "erf"})


def widen(element: Register) -> Register:
    """An element of a tensor, in the type that arithmetic on it is carried out in."""
    return element.resize(accumulator(element.dtype))


def cast(x: Register, source: DType, dtype: DType) -> Register:
    """Between widened elements."""
    return x if source is dtype else compute(Op("cast", [Value(SCALARS[source])], [SCALARS[dtype]]), [x])


def combine(kind: str, a: Register, b: Register) -> Register:
    """An add, a mul, a min or a max as the one instruction by which back ends know a reduction."""
    if kind in ("add", "mul"):
        result: Register = getattr(operator, kind)(a, b)
        return result
    suffix = {"f": "imumf", "i": "si"}.get(a.dtype.kind, "ui")
    return a.apply(f"arith.{kind}{suffix}", b)


def _compute(op: Op, operands: list[Register]) -> Register:
    if op.name in ("min", "max"):
        return combine(op.name, *operands)
    if op.name in _STANDARD_MATHS and operands[0].dtype is F32:
        return cast(operands[0].apply(f"math.{op.name}"), F32, op.result.dtype)
    return compute(op, operands)


class ElementEmitter(Emitter):
    """Emits the region of a map. With `finds_faults`, it keeps the least site at which the element has faulted.

    `readers` is for the host's views, and `buffers` has the flat tensors that the region makes views of.
    """

    def __init__(
        self, views: Views, readers: Mapping[Value, Reader], buffers: Mapping[Value, Tensor], finds_faults: bool
    ) -> None:
        super().__init__(views.tensors.code)
        self._views = views
        self._readers = readers
        self._buffers = buffers
        self._finds_faults = finds_faults
        self.fault = self.code.constant(NO_FAULT, I32)

    def _fault_unless(self, op: Op, holds: Callable[[], Register]) -> None:
        if self._finds_faults and "site" in op.attrs:
            self.fault = select(holds(), self.fault, self.fault.apply("arith.minsi", op.attrs["site"]))

    def visit(self, op: Op) -> None:
        if op.name not in ELEMENTWISE:
            super().visit(op)
            return
        operands = [self.scalar(arg) for arg in op.args]
        if op.name in DIVISIONS:
            self._fault_unless(op, lambda: operands[1].differs(0))
        self.scalars[op.result] = _compute(op, operands)

    def emit_check(self, op: Op) -> None:
        self._fault_unless(op, lambda: self.scalar(op.args[0]))

    def emit_print(self, op: Op) -> None:
        """Only the interpreter prints."""

    def _element(self, view: View, indices: list[Register], is_inside: Register) -> Register:
        offset, *strides = map(self.scalar, [view.offset, *view.strides])
        return self._views.element(self._buffers[view.buffer], select(is_inside, offset, 0), strides, indices)

    def emit_read(self, op: Op) -> None:
        """A compiler may move a `tensor.extract` out of a branch, so a read out of range is sent to the start."""
        access = Access(op)
        indices = [self.scalar(index) for index in access.indices]
        is_inside = self.scalar(access.view.valid)
        for index, size in zip(indices, access.view.sizes, strict=True):
            is_inside &= index.in_range(self.scalar(size))
        self._fault_unless(op, lambda: is_inside)
        indices = [select(is_inside, index, 0) for index in indices]
        read = self._readers.get(access.view_value)
        self.scalars[op.result] = widen(read(indices) if read else self._element(access.view, indices, is_inside))

    # Loops and branches carry the site behind their own values.

    def pass_values(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        return [*super().pass_values(values, receivers), *([self.fault] if self._finds_faults else [])]

    def bind(self, receivers: list[Value], registers: list[Register]) -> None:
        if self._finds_faults:
            *registers, self.fault = registers
        super().bind(receivers, registers)

    def visit_arm(self, op: Op, region: Block) -> list[Register]:
        before = self.fault
        yielded = super().visit_arm(op, region)
        self.fault = before
        return yielded
