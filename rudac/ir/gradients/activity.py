"""Which memories are *active* at each op: they may depend on a variable there, and a result may depend on them."""

from collections import defaultdict

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import BOOL
from rudac.ir.gradients.forward import Forward
from rudac.ir.gradients.memory import Memories


def _takes_bits(op: Op) -> bool:
    return any(inner.name == "bitcast" and inner.args[0].dtype.is_float for inner in op.walk())


class Activity:
    """A float's bits count as active too, so that a gradient which would have to pass through them is refused."""

    def __init__(self, forward: Forward, memories: Memories) -> None:
        self._memories = memories
        self._useful = self._find_useful([memories.of(result.buffer) for result, _ in forward.seeds])
        #: For each op, the active memories among those that it uses, just before it runs.
        self._before: defaultdict[Op, set[Value]] = defaultdict(set)
        variables = {memories.of(variable.buffer) for variable in forward.variables} & self._useful
        #: Those that are active anywhere.
        self.anywhere = set(variables)
        self._spread(forward.block, variables)

    def _find_useful(self, results: list[Value]) -> set[Value]:
        useful = set()
        while results:
            memory = results.pop()
            if memory not in useful and memory.dtype is not BOOL:
                useful.add(memory)
                results += [read for op in self._memories.writers[memory] for read in self._memories.reads[op]]
        return useful

    def _spread(self, block: Block, active: set[Value]) -> None:
        for op in self._memories.statements(block):
            if op.name == "alloc":
                if self._memories.of(op.result) not in self._memories.carried:
                    active.discard(op.result)
            elif op.name == "if":
                arms = [set(active) for _ in op.regions]
                for region, in_arm in zip(op.regions, arms, strict=True):
                    self._spread(region, in_arm)
                active.update(*arms)
            elif op.name == "for":
                count = -1
                while count < len(active):
                    count, in_trip = len(active), set(active)
                    self._spread(op.regions[0], in_trip)
                    active |= in_trip
            else:
                self._spread_through(op, active)

    def _spread_through(self, op: Op, active: set[Value]) -> None:
        reads, writes = active.intersection(self._memories.reads[op]), self._memories.writes[op]
        self._before[op] |= reads | active.intersection(writes)
        if not reads:
            return
        has_bits = op.name == "tensor_map" and (_takes_bits(op) or any(not read.dtype.is_float for read in reads))
        written = {memory for memory in writes if memory in self._useful and (memory.dtype.is_float or has_bits)}
        active |= written
        self.anywhere |= written

    def is_active(self, buffer: Value, op: Op) -> bool:
        """Whether a buffer that the op uses is active just before it."""
        return self._memories.of(buffer) in self._before[op]

    def reads_active(self, op: Op) -> bool:
        return not self._before[op].isdisjoint(self._memories.reads[op])

    def used_in(self, op: Op) -> list[Value]:
        """The active memories that the ops in a loop or a branch use."""
        found: dict[Value, None] = {}
        for inner in (inner for region in op.regions for inner in self._memories.walk(region)):
            if self._before[inner]:
                used = [*self._memories.reads[inner], *self._memories.writes[inner]]
                found.update((memory, None) for memory in used if memory in self.anywhere and memory.dtype.is_float)
        return list(found)
