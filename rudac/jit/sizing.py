"""Which arguments decide the sizes of a program's results. A call that repeats those need not ask for the sizes."""

from collections.abc import Sequence

from rudac.ir.accessors import view_of
from rudac.ir.core import Program
from rudac.ir.signature import Signature
from rudac.ir.transforms.slicing import backward_slice


def sizing_parameters(programs: Sequence[Program], signature: Signature) -> tuple[int, ...] | None:
    """Their positions, on any of the targets. It is None where a size comes out of a branch, a loop or a call."""
    owners = [at for at, parameter in enumerate(signature.parameters) for _ in parameter.types]
    found: set[int] = set()
    for program in programs:
        # A kernel's cube counts follow its parameters.
        owner_of = dict(zip(program.body.params, owners, strict=False))
        inputs = backward_slice([size for result in program.body.yields for size in view_of(result).sizes]).inputs
        if not inputs <= owner_of.keys():
            return None
        found.update(owner_of[value] for value in inputs)
    return tuple(sorted(found))
