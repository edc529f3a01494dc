"""What a shared program returns. Its caller works out the sizes and allocates the tensors, and passes those in.

So the caller knows as much about a result as if it had traced the program itself.
"""

from collections.abc import Iterator
from dataclasses import replace

from rudac.dsl.state.trace import builder, current
from rudac.dsl.values import tensors
from rudac.dsl.values.comptime import is_run_time
from rudac.dsl.values.kinds import TensorView, rebuild_if_changed
from rudac.dsl.values.specialise import Unshareable
from rudac.ir.core import Block, Op, Value, constant
from rudac.ir.ops import DIVISIONS
from rudac.ir.rewriter import erase_ops
from rudac.ir.transforms.slicing import backward_slice


def leaves(result: object) -> Iterator[object]:
    if isinstance(result, tuple):
        for item in result:
            yield from leaves(item)
    else:
        yield result


def buffers_in(result: object) -> list[Value]:
    return [leaf.buffer for leaf in leaves(result) if isinstance(leaf, TensorView)]


def _scalars_in(result: object) -> Iterator[Value]:
    for leaf in leaves(result):
        if isinstance(leaf, TensorView):
            yield from (leaf.valid, leaf.is_scalar, leaf.offset, *leaf.sizes, *leaf.strides)
        elif isinstance(leaf, Value):
            yield leaf
        elif is_run_time(leaf):
            raise Unshareable


class Results:
    """Makes the tensors that a function's body allocates and returns into parameters, after its others."""

    def __init__(self, body: Block, returned: object) -> None:
        self.returned = returned
        #: The `alloc` of each new buffer.
        self.allocs: dict[Value, Op] = {}
        for buffer in buffers_in(returned):
            if alloc := buffer.defined_by("alloc"):
                self.allocs[buffer] = alloc
            elif buffer not in body.params and not buffer.defined_by("constant"):
                raise Unshareable
        scalars = [*_scalars_in(returned), *(alloc.args[0] for alloc in self.allocs.values())]
        self._arithmetic, inputs = backward_slice(scalars)
        is_plain = inputs <= set(body.params) and current().specialisation.slices.keys().isdisjoint(scalars)
        if not is_plain or any(buffer.dtype.is_weak for buffer in self.allocs):
            raise Unshareable
        erase_ops(body, set(self.allocs.values()).__contains__)
        for buffer in self.allocs:
            buffer.op = None
            body.params.append(buffer)

    def prepare(self, copies: dict[Value, Value]) -> None:
        """Emit what goes before a call. `copies` has the argument for each parameter, and gets the new buffers."""
        apply = builder().apply
        for op in self._arithmetic:
            args = [copies.get(arg, arg) for arg in op.args]
            if op.name in DIVISIONS and op.result.dtype.is_integer:
                # It is for the function to refuse a zero, or to fault on it.
                is_zero = apply("eq", args[1], constant(0, op.result.dtype))
                args[1] = apply("select", is_zero, constant(1, op.result.dtype), args[1])
            copies[op.result] = apply(op.name, *args, dtype=op.result.dtype)
        for buffer, alloc in self.allocs.items():
            (count,) = alloc.args
            copies[buffer] = builder().value("alloc", [copies.get(count, count)], buffer.type, **alloc.attrs)

    def in_caller(self, copies: dict[Value, Value], arguments: list[TensorView]) -> object:
        """What one call returns. `arguments` are the tensors that it was given."""
        given = {tensor.buffer: tensor for tensor in arguments}
        new_origins = {buffer: tensors.new_origin() for buffer in self.allocs}

        def copy(value: Value) -> Value:
            return copies.get(value, value)

        def convert(item: object) -> object:
            if isinstance(item, tuple):
                return rebuild_if_changed(item, list(map(convert, item)))
            if not isinstance(item, TensorView):
                return copy(item) if isinstance(item, Value) else item
            source = given.get(copy(item.buffer), item)
            return replace(
                item,
                name=source.name,
                buffer=copy(item.buffer),
                valid=copy(item.valid),
                offset=copy(item.offset),
                sizes=tuple(map(copy, item.sizes)),
                strides=tuple(map(copy, item.strides)),
                origin=new_origins.get(item.buffer, source.origin),
                is_scalar=copy(item.is_scalar),
            )

        return convert(self.returned)
