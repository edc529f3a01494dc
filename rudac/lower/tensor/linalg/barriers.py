"""The places where standard ops alone would be silently wrong on IREE, and its barriers have to stand.

A barrier hides a value from the compiler, and costs nothing at run time.
"""

from rudac.ir.dtypes import BOOL
from rudac.lower.mlir.code import Register, select
from rudac.lower.tensor.linalg.tensors import Tensor, Tensors, dimensions


def _hidden(x: Register) -> Register:
    """IREE mixes up the operands of a barrier that has several."""
    return x.apply("util.optimization_barrier")


class Barriers:
    """For one function. It `is_dynamic` if any of its tensors has a size that only the run knows."""

    def __init__(self, tensors: Tensors, is_dynamic: bool) -> None:
        self._tensors = tensors
        self._is_dynamic = is_dynamic
        #: The tensors that are known to start their allocations.
        self._unpacked: set[Register] = set()

    def _with_sizes(self, x: Tensor) -> Tensor:
        if None not in dimensions(x.shape):
            return x
        text = f"flow.tensor.tie_shape {x.register} : {self._tensors.sized_type(x)}"
        return x._replace(register=self._tensors.code.value(text, x.register.dtype))

    def _hidden(self, x: Tensor) -> Register:
        return self._with_sizes(x._replace(register=_hidden(x.register))).register

    def _copy(self, x: Tensor) -> Tensor:
        """A copy that IREE cannot leave out. It does not see that a barrier's result shares its operand's memory."""
        always = _hidden(self._tensors.code.constant(True, BOOL))
        return self._tensors.elementwise(x, x.dtype, lambda element: select(always, element, 0))

    def writable(self, x: Tensor) -> Tensor:
        """A tensor of which a part is about to be replaced.

        In place of copying the result of a dispatch that reads nothing, IREE runs it twice, and then merges the two.
        """
        return self._copy(x)._replace(is_generated=False) if x.is_generated else x

    # Arguments

    def keep_unchanged(self, arguments: list[Tensor]) -> None:
        """Call this last. IREE writes in place to a tensor that nothing uses later, even if the caller has it."""
        for x in arguments:
            _hidden(x.register)

    def detached(self, result: Tensor) -> Register:
        """A result that is complete, and in memory of its own, before any `Mut` argument is overwritten.

        IREE takes the buffer that receives a `Mut` for another than the one that it was read from.
        """
        return self._hidden(self._copy(result) if result.may_be_argument else result)

    # Loops and branches
    #
    # IREE packs tensors into allocations, at aligned offsets. Its range analysis gives up on the alignment of a
    # run-time size without saying so. Where two paths meet, it then takes such an offset or size to be what it is on
    # the other path, and tensors overlap. So all that a loop or a branch passes on is hidden from it.

    def passed(self, x: Tensor, keeps_size: bool = True) -> Register:
        """A tensor as it goes into a loop, or out of a region."""
        if not self._is_dynamic or (keeps_size and x.register in self._unpacked):
            return x.register
        return self._hidden(self._copy(x))

    def received(self, x: Tensor) -> Tensor:
        """The other end of `passed`."""
        x = self._with_sizes(x)
        self._unpacked.add(x.register)
        return x

    def received_number(self, x: Register) -> Register:
        return _hidden(x) if self._is_dynamic else x
