"""The instructions of MLIR's `tensor` and `linalg` dialects, on tensors whose sizes are polynomials."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rudac.ir.dtypes import I64, DType
from rudac.lower.mlir.code import Code, Register, declared, initialised, types_of
from rudac.lower.mlir.syntax import commas, opaque_type, quoted, type_name
from rudac.lower.tensor.linalg.analyses.facts import Facts
from rudac.lower.tensor.linalg.analyses.polynomials import ONE, ZERO, Shape, product
from rudac.lower.tensor.linalg.analyses.windows import Span
from rudac.lower.tensor.linalg.scalars import Scalars

#: The sizes as a type has them. None is a size that only the run knows.
Dimensions = Sequence[int | None]


class Tensor(NamedTuple):
    register: Register
    dtype: DType
    shape: Shape
    #: Whether IREE may find that this is one of the function's arguments, as it does with `x * 1`.
    may_be_argument: bool = True
    #: Whether IREE may find that all its elements are equal.
    is_uniform: bool = False
    #: Whether IREE may compute it in a dispatch that reads no tensor.
    is_generated: bool = False

    @property
    def typed(self) -> str:
        return f"{self.register} : {self.register.type}"


class Indexed(NamedTuple):
    """An operand of a loop nest, with the loop that walks each of its axes."""

    tensor: Tensor
    loops: Sequence[int]


#: Takes a function that gives the index of a loop, and an element of each input. Gives an element of the result.
Body = Callable[[Callable[[int], Register], list[Register]], Register]


def dimensions(shape: Shape) -> Dimensions:
    """A negative size is refused before any tensor is made, but has to be a valid type."""
    return [None if size.const is None or size.const < 0 else size.const for size in shape]


def tensor_type(sizes: Dimensions, element: str) -> DType:
    return opaque_type(f"tensor<{''.join('?x' if size is None else f'{size}x' for size in sizes)}{element}>")


def type_of(shape: Shape, dtype: DType) -> DType:
    return tensor_type(dimensions(shape), type_name(dtype))


def _affine_map(rank: int, loops: Sequence[int]) -> str:
    return f"affine_map<({commas(f'd{loop}' for loop in range(rank))}) -> ({commas(f'd{loop}' for loop in loops)})>"


def _are_generated(tensors: Sequence[Tensor]) -> bool:
    return all(x.is_uniform or x.is_generated for x in tensors)


def _operands(keyword: str, tensors: Sequence[Tensor]) -> str:
    registers = [tensor.register for tensor in tensors]
    return f"{keyword}({commas(registers)} : {types_of(registers)}) " if tensors else ""


class TensorCode(Code):
    """Adds regions other than those of `scf.for` and `scf.if`."""

    nests_long_blocks = False

    def __init__(self) -> None:
        super().__init__()
        self._depth = 0

    def _indented(self, line: str) -> str:
        return "  " * self._depth + super()._indented(line)

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1

    @contextmanager
    def region(self, opening: str, results: Sequence[Register], closing: str = "}") -> Iterator[None]:
        """A region whose terminator the caller writes."""
        self.emit(f"{opening} {{", results)
        with self.indented():
            yield
        self.emit(closing)

    @contextmanager
    def loop_below(self, stop: Register, state: list[Register]) -> Iterator[None]:
        """Runs while the first item of the state is less than `stop`. A flag would be corrupted in the VM's jumps."""
        tested, parameters, results = (self.fresh_like(state) for _ in range(3))
        types = types_of(state)
        with self.region(f"scf.while ({initialised(tested, state)}) : ({types}) -> ({types})", results, "} do {"):
            self.emit(f"scf.condition({tested[0] < stop}) {commas(tested)} : {types}")
        with self.indented():
            self.emit(f"^body({declared(parameters)}):")
            state[:] = parameters
            yield
            self.emit(f"scf.yield {commas(state)} : {types}")
        self.emit("}")
        state[:] = results


class Tensors:
    """Appends to one function."""

    def __init__(self, code: TensorCode, scalars: Scalars, facts: Facts) -> None:
        self.code = code
        self.scalars = scalars
        self.facts = facts

    def _new(self, text: str, dtype: DType, shape: Shape, may_be_argument: bool = True) -> Tensor:
        """The text ends where the result's type goes."""
        type = type_of(shape, dtype)
        return Tensor(self.code.value(f"{text}{type.name}", type), dtype, shape, may_be_argument)

    def dynamic_sizes(self, shape: Shape) -> str:
        return commas(
            self.scalars.index(size) for size, fixed in zip(shape, dimensions(shape), strict=True) if fixed is None
        )

    def sized_type(self, x: Tensor) -> str:
        """As IREE's own ops take a type: with the sizes that it lacks."""
        sizes = self.dynamic_sizes(x.shape)
        return f"{x.register.type}{{{sizes}}}" if sizes else x.register.type

    def _mixed(self, numbers: Shape) -> str:
        """A list of literals and `index` values."""
        pairs = zip(numbers, dimensions(numbers), strict=True)
        return f"[{commas(self.scalars.index(number) if fixed is None else fixed for number, fixed in pairs)}]"

    def empty(self, shape: Shape, dtype: DType) -> Tensor:
        return self._new(f"tensor.empty({self.dynamic_sizes(shape)}) : ", dtype, shape, False)

    def fill(self, shape: Shape, value: Register) -> Tensor:
        out = self.empty(shape, value.dtype)
        if ZERO in shape:
            return out
        text = f"linalg.fill ins({value} : {value.type}) outs({out.typed}) -> {out.register.type}"
        return out._replace(register=self.code.value(text, out.register.dtype), is_uniform=True)

    def constant(self, literal: str, shape: Shape, dtype: DType) -> Tensor:
        return self._new(f"arith.constant dense<{literal}> : ", dtype, shape, False)

    def extract(self, x: Tensor, indices: Sequence[Register]) -> Register:
        place = commas(self.code.to_index(index) for index in indices)
        return self.code.value(f"tensor.extract {x.register}[{place}] : {x.register.type}", x.dtype)

    # Shapes

    def cast(self, register: Register, type: DType) -> Register:
        if register.type == type.name:
            return register
        return self.code.value(f"tensor.cast {register} : {register.type} to {type.name}", type)

    def _groups(self, coarse: Shape, fine: Shape) -> list[list[int]] | None:
        """The axes of `fine` that make up each axis of `coarse`. None if there are no such runs."""
        sizes = [self.facts.normal(size) for size in fine]
        groups: list[list[int]] = []
        start = 0
        for wanted in map(self.facts.normal, coarse):
            ends = (end for end in range(start + 1, len(fine) + 1) if product(sizes[start:end]) == wanted)
            if (end := next(ends, None)) is None:
                return None
            groups.append(list(range(start, end)))
            start = end
        if any(size != ONE for size in (sizes if groups else fine)[start:]):
            return None
        if groups:
            groups[-1] += range(start, len(fine))
        return groups

    def _collapsed_type(self, fine: Shape, groups: list[list[int]], dtype: DType) -> DType:
        parts = [tuple(fine[axis] for axis in group) for group in groups]
        return tensor_type(
            [None if None in dimensions(part) else product(part).const for part in parts], type_name(dtype)
        )

    def _collapse(self, x: Tensor, groups: list[list[int]]) -> Register:
        if len(groups) == len(x.shape):
            return x.register
        type = self._collapsed_type(x.shape, groups, x.dtype)
        return self.code.value(
            f"tensor.collapse_shape {x.register} {groups} : {x.register.type} into {type.name}", type
        )

    def _expand(self, register: Register, groups: list[list[int]], shape: Shape, dtype: DType) -> Register:
        register = self.cast(register, self._collapsed_type(shape, groups, dtype))
        if len(groups) == len(shape):
            return register
        text = f"tensor.expand_shape {register} {groups} output_shape {self._mixed(shape)} : {register.type} into "
        return self._new(text, dtype, shape).register

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """The caller knows that the number of elements is the same."""
        if shape == x.shape:
            return x
        if (groups := self._groups(shape, x.shape)) is not None:
            register = self.cast(self._collapse(x, groups), type_of(shape, x.dtype))
        elif (groups := self._groups(x.shape, shape)) is not None:
            register = self._expand(x.register, groups, shape, x.dtype)
        elif not x.shape or not shape:
            return self.reshape(self.reshape(x, (ONE,)), shape)
        else:
            flat = self._collapse(x, [list(range(len(x.shape)))])
            if product(shape).const != product(x.shape).const:
                flat = self.cast(flat, tensor_type([None], type_name(x.dtype)))
            register = self._expand(flat, [list(range(len(shape)))], shape, x.dtype)
        return x._replace(register=register, shape=shape)

    def flatten(self, x: Tensor) -> Tensor:
        return self.reshape(x, (product(x.shape),))

    def _slice(self, spans: Sequence[Span]) -> str:
        starts, lengths = tuple(span.start for span in spans), tuple(span.length for span in spans)
        return f"{self._mixed(starts)} {self._mixed(lengths)} {[span.step for span in spans]}"

    def extract_slice(self, x: Tensor, spans: Sequence[Span]) -> Tensor:
        text = f"tensor.extract_slice {x.register}{self._slice(spans)} : {x.register.type} to "
        part = self._new(text, x.dtype, tuple(span.length for span in spans))
        return x._replace(register=part.register, shape=part.shape)

    def insert_slice(self, part: Tensor, x: Tensor, spans: Sequence[Span]) -> Tensor:
        part = self.reshape(part, tuple(span.length for span in spans))
        text = f"tensor.insert_slice {part.register} into {x.register}{self._slice(spans)} : {part.register.type} into "
        return self._new(text, x.dtype, x.shape, x.may_be_argument)

    # Loop nests. IREE's compiler crashes on one that it knows to be empty.

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if list(order) == sorted(order):
            return x
        out = self.empty(tuple(x.shape[axis] for axis in order), x.dtype)
        if ZERO in x.shape:
            return out
        text = f"linalg.transpose ins({x.typed}) outs({out.typed}) permutation = {list(order)}"
        register = self.code.value(text, out.register.dtype)
        return x._replace(register=register, shape=out.shape, is_generated=_are_generated([x]))

    def generic(self, shape: Shape, dtype: DType, inputs: Sequence[Indexed], body: Body) -> Tensor:
        """A loop for each axis of the result. The body can use only the scalars that have been computed before it."""
        code = self.code
        out = self.empty(shape, dtype)
        if ZERO in shape:
            return out
        rank = len(shape)
        maps = commas(_affine_map(rank, loops) for loops in [*(x.loops for x in inputs), range(rank)])
        traits = f"{{indexing_maps = [{maps}], iterator_types = [{commas([quoted('parallel')] * rank)}]}}"
        operands = f"{_operands('ins', [x.tensor for x in inputs])}outs({out.typed})"
        result = code.fresh(out.register.dtype)
        elements = [code.fresh(x.tensor.dtype) for x in inputs]

        def index(loop: int) -> Register:
            return code.value(f"arith.index_cast {code.handle(f'linalg.index {loop} : index')} : index to i64", I64)

        with code.region(f"linalg.generic {traits} {operands}", [result], f"}} -> {result.type}"):
            code.emit(f"^body({declared([*elements, code.fresh(dtype)])}):")
            value = body(index, elements)
            code.emit(f"linalg.yield {value} : {value.type}")
        sources = [x.tensor for x in inputs]
        is_uniform = bool(sources) and all(x.is_uniform for x in sources)
        return Tensor(result, dtype, shape, is_uniform=is_uniform, is_generated=_are_generated(sources))

    def elementwise(self, x: Tensor, dtype: DType, rule: Callable[[Register], Register]) -> Tensor:
        return self.generic(x.shape, dtype, [Indexed(x, range(len(x.shape)))], lambda _, elements: rule(*elements))

    def reduce(
        self, x: Tensor, axes: Sequence[int], initial: Register, combine: Callable[[Register, Register], Register]
    ) -> Tensor:
        """The result lacks the axes."""
        if not axes:
            return x
        code = self.code
        out = self.fill(tuple(size for axis, size in enumerate(x.shape) if axis not in axes), initial)
        if ZERO in x.shape:
            return out
        result = code.fresh(out.register.dtype)
        element, total = code.fresh(x.dtype), code.fresh(x.dtype)
        header = f"linalg.reduce ins({x.typed}) outs({out.typed}) dimensions = {list(axes)}"
        with code.region(f"{header} ({declared([element, total])})", [result]):
            code.emit(f"linalg.yield {combine(element, total)} : {total.type}")
        return Tensor(result, x.dtype, out.shape, is_generated=_are_generated([x]))

    def matmul(self, left: Tensor, right: Tensor, shape: Shape, dtype: DType) -> Tensor:
        """Of two matrices, or of two batches of them."""
        out = self.fill(shape, self.code.constant(0, dtype))
        if ZERO in (*left.shape, *right.shape):
            return out
        name = "linalg.matmul" if len(shape) == 2 else "linalg.batch_matmul"
        result = self._new(f"{name} {_operands('ins', [left, right])}outs({out.typed}) -> ", dtype, shape, False)
        return result._replace(is_generated=_are_generated([left, right]))
