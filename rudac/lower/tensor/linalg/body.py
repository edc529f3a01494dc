"""The walk through host code, in which each buffer is a tensor that loops and branches pass on by value."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from rudac.ir.accessors import (
    Branch,
    Constant,
    Launch,
    Loop,
    TensorMap,
    TensorMatmul,
    TensorReduce,
    TensorScan,
)
from rudac.ir.core import INDEX, Block, Op, Value
from rudac.ir.dtypes import BOOL, I32, I64, UNSIGNED
from rudac.ir.effects import can_fault
from rudac.ir.faults import Site, SiteKind, message
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.dispatch import NO_FAULT
from rudac.lower.host.hal import Status
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.syntax import quoted, type_name
from rudac.lower.tensor.linalg.analyses.buffers import Buffers, written_by
from rudac.lower.tensor.linalg.analyses.polynomials import Polynomial, Shape
from rudac.lower.tensor.linalg.dispatches import Target, dispatch
from rudac.lower.tensor.linalg.operations import Operations
from rudac.lower.tensor.linalg.tensors import Indexed, Tensor, Tensors, tensor_type
from rudac.lower.tensor.linalg.views import Views


def _buffers_first(value: Value) -> bool:
    """IREE drops a loop's unused scalar results, and crashes if that has changed the position of a tensor."""
    return not value.type.is_buffer


class _HostWalk:
    """Loops, branches and scalars. Scalars are carried as i64, since the VM's jumps corrupt values of mixed widths."""

    def __init__(self, tensors: Tensors, sites: Sequence[Site]) -> None:
        self.tensors = tensors
        self.code = tensors.code
        self.scalars = tensors.scalars
        self.facts = tensors.facts
        self.sites = sites
        self._numbers = {site: number for number, site in enumerate(sites)}

    def fail_if(self, condition: Register, site: Site) -> None:
        """`cf.assert` is the standard op, but IREE strips it at O3."""
        status = Status.INVALID_ARGUMENT if site.kind is SiteKind.REFUSAL else Status.OUT_OF_RANGE
        text = message(self._numbers.setdefault(site, len(self._numbers)), site)
        with self.code.when(condition):
            self.code.emit(f"util.status.check_ok {self.code.constant(status, I32)}, {quoted(text)}")

    def visit_block(self, block: Block) -> None:
        for op in block.statements:
            if op.name not in ELEMENTWISE and op.name != "view":
                getattr(self, f"emit_{op.name}")(op)

    @contextmanager
    def scope(self) -> Iterator[None]:
        with self.scalars.scope(), self.facts.scope():
            yield

    def changed_in(self, op: Op) -> list[Value]:
        """What a loop or a branch has to carry besides its own values."""
        return []

    def pack(self, value: Value, receiver: Value) -> list[Register]:
        x = self.scalars.register(value)
        return [(x.bitcast(UNSIGNED[x.dtype.bits]) if x.dtype.is_float else x).resize(I64)]

    def unpack(self, receiver: Value, registers: Iterator[Register]) -> None:
        word, dtype = next(registers), receiver.dtype
        self.scalars.bind(
            receiver, word.differs(0) if dtype is BOOL else word.resize(UNSIGNED[dtype.bits]).bitcast(dtype)
        )

    def _pass(self, values: Iterable[Value], receivers: Iterable[Value]) -> list[Register]:
        pairs = sorted(zip(values, receivers, strict=True), key=lambda pair: _buffers_first(pair[1]))
        return [x for value, receiver in pairs for x in self.pack(value, receiver)]

    def _receive(self, receivers: Iterable[Value], registers: Iterable[Register]) -> None:
        remaining = iter(registers)
        for receiver in sorted(receivers, key=_buffers_first):
            self.unpack(receiver, remaining)

    def emit_if(self, op: Op) -> None:
        branch = Branch(op)
        changed = self.changed_in(op)

        def arm(block: Block, holds: bool) -> list[Register]:
            with self.scope():
                self.facts.assume(branch.condition, holds)
                self.visit_block(block)
                return self._pass(block.yields + changed, op.results + changed)

        then, otherwise = (partial(arm, *choice) for choice in branch.arms)
        self._receive(op.results + changed, self.code.if_else(self.scalars.register(branch.condition), then, otherwise))

    def emit_for(self, op: Op) -> None:
        """As an `scf.while`. In an `scf.for`, IREE loses the sizes of the tensors that flow through branches."""
        loop = Loop(op)
        changed = self.changed_in(op)
        start, stop, step = map(self.scalars.register, loop.bounds)
        state = [start, *self._pass(loop.inits + changed, loop.params + changed)]
        with self.code.loop_below(stop, state), self.scope():
            index, *carried = state
            self._receive([loop.index], [index])
            self.facts.assume_inside(loop)
            self._receive(loop.params + changed, carried)
            self.visit_block(loop.body)
            following = index + step
            if loop.step.const != 1:
                # The sum may have overflowed.
                following = select(step.in_range(stop - index), following, stop)
            if not loop.condition.const:
                following = select(self.scalars.register(loop.condition), following, stop)
            state[:] = following, *self._pass(loop.updates + changed, loop.params + changed)
        self._receive(op.results + changed, state[1:])


class Checks(_HostWalk):
    """For a program that has nothing left but its checks."""

    def emit_check(self, op: Op) -> None:
        self.fail_if(~self.scalars.register(op.args[0]), self.sites[op.attrs["site"]])

    emit_require = emit_check


class Body(_HostWalk):
    """For a program whose checks have been passed. `kernel_sites` has the sites of each launch."""

    def __init__(
        self,
        views: Views,
        sites: Sequence[Site],
        buffers: Buffers,
        target: Target,
        kernel_sites: Mapping[Op, Sequence[Site]],
    ) -> None:
        super().__init__(views.tensors, sites)
        self._views = views
        self._operations = Operations(views)
        self._barriers = views.barriers
        self._buffers = buffers
        self._target = target
        self._kernel_sites = kernel_sites
        #: Two names have the same tag if they are one buffer. A new tag is greater than all that are in scope.
        self._tags: dict[Value, Register] = {}
        self._greatest_tag = self.code.integer(0)

    def define(self, buffer: Value, contents: Tensor | Shape) -> None:
        """Start a new buffer."""
        self._views.contents[buffer] = contents
        if buffer in self._buffers.tagged:
            self._greatest_tag = self._tags[buffer] = self._greatest_tag + 1

    # Control flow

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = dict(self._views.contents), dict(self._tags), self._greatest_tag
        with super().scope():
            yield
        self._views.contents, self._tags, self._greatest_tag = outer

    def changed_in(self, op: Op) -> list[Value]:
        return self._buffers.changed_in(op)

    def pack(self, value: Value, receiver: Value) -> list[Register]:
        if not value.type.is_buffer:
            return super().pack(value, receiver)
        x = self._views.held(value)
        if (shape := self._buffers.shape(receiver)) is not None:
            register = self._barriers.passed(self.tensors.reshape(x, shape))
        else:
            flat = self._barriers.passed(self.tensors.flatten(x), keeps_size=False)
            register = self.tensors.cast(flat, tensor_type([None], type_name(x.dtype)))
        return [register, self._tags[value]] if receiver in self._buffers.tagged else [register]

    def unpack(self, receiver: Value, registers: Iterator[Register]) -> None:
        if not receiver.type.is_buffer:
            super().unpack(receiver, iter([self._barriers.received_number(next(registers))]))
            return
        register = next(registers)
        if (shape := self._buffers.shape(receiver)) is None:
            count = Value(INDEX)
            size = self.code.handle(f"tensor.dim {register}, {self.code.to_index(0)} : {register.type}")
            self.unpack(count, iter([self.code.value(f"arith.index_cast {size} : index to i64", I64)]))
            shape = (Polynomial.of(count),)
        self._views.contents[receiver] = self._barriers.received(Tensor(register, receiver.dtype, shape))
        if receiver in self._buffers.tagged:
            self._tags[receiver] = tag = next(registers)
            self._greatest_tag = select(tag > self._greatest_tag, tag, self._greatest_tag)

    def emit_require(self, op: Op) -> None:
        self.facts.assume(op.args[0])

    emit_check = emit_require

    # Buffers

    def emit_alloc(self, op: Op) -> None:
        shape, dtype = self._buffers.shape(op.result), op.result.dtype
        assert shape is not None
        self.facts.assume_not_negative(shape)
        self.define(
            op.result, self.tensors.fill(shape, self.code.constant(0, dtype)) if op.attrs.get("clear") else shape
        )

    def emit_constant(self, op: Op) -> None:
        data, shape, dtype = Constant(op), self._buffers.shape(op.result), op.result.dtype
        assert shape is not None
        if dtype is BOOL:
            # In hex, MLIR packs them in bits.
            literal = str(data.array.reshape([size.const or 0 for size in shape]).tolist()).lower()
        else:
            literal = f'"0x{data.hex}"'
        self.define(op.result, self.tensors.constant(literal, shape, dtype))

    @contextmanager
    def _writing(self, op: Op) -> Iterator[None]:
        """Afterwards, pass what was written on to the other names that each buffer may have."""
        shared = [buffer for buffer in written_by(op) if self._buffers.aliases[op, buffer]]
        before = {buffer: self._views.held(buffer) for buffer in shared}
        yield
        after = {buffer: self._views.held(buffer) for buffer in shared}
        for buffer, new in after.items():
            is_alone = not any(self._buffers.may_alias(buffer, other) for other in written_by(op))
            for alias in self._buffers.aliases[op, buffer]:
                self._pass_on(buffer, alias, None if is_alone else before[buffer], new)

    def _pass_on(self, buffer: Value, alias: Value, old: Tensor | None, new: Tensor) -> None:
        """A kernel may write two parts of a buffer by two names. With `old`, only the elements that changed pass."""
        held = self._views.held(alias)

        def merged(_: object, elements: list[Register]) -> Register:
            was, now = (x.bitcast(UNSIGNED[x.dtype.bits]) if x.dtype.is_float else x for x in elements[:2])
            return select(was.differs(now), elements[1], elements[2])

        def updated() -> list[Register]:
            with self.scalars.scope():
                if old is None:
                    return [self._barriers.passed(self.tensors.reshape(new, held.shape))]
                inputs = [
                    Indexed(self.tensors.reshape(x, held.shape), range(len(held.shape))) for x in (old, new, held)
                ]
                return [self._barriers.passed(self.tensors.generic(held.shape, held.dtype, inputs, merged))]

        def kept() -> list[Register]:
            with self.scalars.scope():
                return [self._barriers.passed(held)]

        is_same = self._tags[buffer].equals(self._tags[alias])
        (register,) = self.code.if_else(is_same, updated, kept)
        self._views.contents[alias] = self._barriers.received(Tensor(register, held.dtype, held.shape))

    # Work

    def _fail_on_fault(self, word: Register, op: Op, sites: Sequence[Site]) -> None:
        with self.code.when(word.differs(NO_FAULT)):
            for number in sorted({inner.attrs["site"] for inner in op.walk() if "site" in inner.attrs}):
                self.fail_if(word.equals(number), sites[number])

    def emit_tensor_map(self, op: Op) -> None:
        if can_fault(TensorMap(op).body):
            self._fail_on_fault(self._operations.least_fault(TensorMap(op)), op, self.sites)
        with self._writing(op):
            self._operations.map(TensorMap(op))

    def emit_tensor_reduce(self, op: Op) -> None:
        self._operations.reduce(TensorReduce(op))

    def emit_tensor_scan(self, op: Op) -> None:
        self._operations.scan(TensorScan(op))

    def emit_tensor_matmul(self, op: Op) -> None:
        self._operations.matmul(TensorMatmul(op))

    def emit_launch(self, op: Op) -> None:
        with self._writing(op):
            fault_word = dispatch(Launch(op), self._target, self._views)
        if fault_word is not None:
            self._fail_on_fault(fault_word, op, self._kernel_sites[op])
