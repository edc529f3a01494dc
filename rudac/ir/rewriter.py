"""Changing the ops of a block in place. Passes insert and erase ops through this, and not by editing lists.

for op, rewriter in rewrite(program.body):
    if op.name == "alloc":
        fits = rewriter.apply("le", op.args[0], limit)
        rewriter.emit("require", [fits], message="too large")
"""

from collections.abc import Callable, Iterator

from rudac.ir.accessors import Loop
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value


class Rewriter(Builder):
    """A builder that steps through a block, and adds ops in front of the one that it stands at, `op`.

    It starts at `before`, or else at the block's first op. Iterating moves it to each op that the block has at that
    moment, so new ops are not visited, and they take the source location of the op that they are put in front of. The
    block is whole at every step. While a rewriter is in use, nothing else may insert or erase ops in its block.

    `parent` is the rewriter of the enclosing block, which stands at the op that holds this one.
    """

    def __init__(self, block: Block, parent: "Rewriter | None" = None, before: Op | None = None) -> None:
        super().__init__(block)
        self.parent = parent
        self._move_to(0 if before is None else block.ops.index(before))

    def _move_to(self, position: int) -> None:
        self.op = self.block.ops[position]
        self._is_erased = False
        # Where `insert` and `insert_after` put their next ops.
        self._before = position
        self._after = position + 1

    def __iter__(self) -> Iterator[Op]:
        self._known.clear()
        for remaining in range(len(self.block.ops), 0, -1):
            # The ops that have not been visited are still the last of the block.
            self._move_to(len(self.block.ops) - remaining)
            self.location = self.op.location
            yield self.op

    def __reversed__(self) -> Iterator[Op]:
        for position in reversed(range(len(self.block.ops))):
            # What was built at the previous step lies further on, so it cannot be reused here.
            self._known.clear()
            self._move_to(position)
            self.location = self.op.location
            yield self.op

    def walk(self, into_kernels: bool = True) -> Iterator[tuple[Op, "Rewriter"]]:
        """Visit the ops of nested blocks too, each op before those of its regions."""
        for op in self:
            yield op, self
            if not self._is_erased and (into_kernels or op.name not in ("launch", "tensor_map")):
                for region in op.regions:
                    yield from Rewriter(region, self).walk(into_kernels)

    def insert(self, op: Op) -> Op:
        """Put an op in front of the current one, and behind those that were inserted earlier."""
        self.block.ops.insert(self._before, op)
        self._before += 1
        self._after += 1
        return op

    def insert_after(self, op: Op) -> Op:
        """Put an op behind the current one, and behind those that were put there earlier."""
        self.block.ops.insert(self._after, op)
        self._after += 1
        return op

    def erase(self) -> None:
        """Take the current op out of the block. It is unchanged, and may be inserted elsewhere."""
        assert not self._is_erased
        del self.block.ops[self._before]
        self._is_erased = True
        self._after -= 1


def rewrite(block: Block) -> Iterator[tuple[Op, Rewriter]]:
    """Every op in a block and in those nested in it, in program order, with a rewriter that stands at that op."""
    return Rewriter(block).walk()


def rewrite_host(program: Program) -> Iterator[tuple[Op, Rewriter]]:
    """Like `rewrite`, for the ops outside kernels and maps."""
    return Rewriter(program.body).walk(into_kernels=False)


def erase_ops(block: Block, is_unwanted: Callable[[Op], bool]) -> None:
    """Erase the ops that a test picks, from a block and from those nested in it."""
    block.ops = [op for op in block.ops if not is_unwanted(op)]
    for op in block.ops:
        for region in op.regions:
            erase_ops(region, is_unwanted)


def erase_carried(op: Op, result: Value) -> None:
    """Make a loop or a branch stop carrying the value behind one of its results."""
    # The carried values come last in each of these lists.
    from_end = op.results.index(result) - len(op.results)
    lists = [op.results, *(region.yields for region in op.regions)]
    if op.name == "for":
        lists += [op.args, Loop(op).body.params]
    for values in lists:
        del values[from_end]
