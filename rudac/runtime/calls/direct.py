"""The code for a signature's usual calls on the CPU, in which every array can be used as it lies.

It makes each of the launcher's checks in one straight line. It only ever accepts: at anything else, it hands the whole
call to the launcher, which copies or refuses.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Protocol, TypeAlias

from rudac.errors import RudacError
from rudac.ir.dtypes import I64
from rudac.ir.signature import Parameter, Signature
from rudac.runtime.calls.overlaps import Spans, find_overlap
from rudac.runtime.calls.source import Source
from rudac.runtime.drivers.interface import Argument
from rudac.runtime.drivers.native.calls import CpuExecutor
from rudac.runtime.interop import torch_profiler
from rudac.runtime.operands import Operand
from rudac.runtime.scalars import OVERFLOW, scalar

#: Runs a call. It takes the operands that are not bound, `cubes` and `elements`.
Run: TypeAlias = Callable[[Sequence[object], object, object], object]

#: With more tensors, one sweep finds overlaps sooner than a test of each pair.
_MAX_PAIRED = 12


class Fallback(Protocol):
    """The launcher, for the same operands."""

    def run(self, operands: Sequence[object], cubes: object, elements: object) -> object: ...

    def grid(self, cubes: object, elements: object) -> Sequence[int]: ...

    def note_failure(self, error: RudacError, operands: Sequence[object]) -> None: ...


def expected_key(parameter: Parameter) -> tuple[object, ...]:
    """The `Layout.key` of the host's arrays that the code takes as they are."""
    return parameter.dtype, len(parameter.shape or ()), parameter.unit_axis, None


class _Writer:
    """The lines know the operand at position 3 as o3. If it is a tensor, l3 is the layout that the code sees."""

    def __init__(self, signature: Signature, fixed: Mapping[int, Argument], fallback: Fallback) -> None:
        self.source = Source(
            general=fallback.run,
            grid=fallback.grid,
            note_failure=fallback.note_failure,
            is_profiled=torch_profiler.is_running,
            scalar=scalar,
            find_overlap=find_overlap,
            RudacError=RudacError,
        )
        self._signature = signature
        self._free = {at: parameter for at, parameter in enumerate(signature.parameters) if at not in fixed}
        self._tensors = {at: parameter for at, parameter in self._free.items() if parameter.shape is not None}
        self._fixed = {at: given for at, given in fixed.items() if isinstance(given, Operand)}
        self._fixed_written = [given for at, given in self._fixed.items() if signature.parameters[at].mutable]

    def _decline_if(self, *conditions: str) -> None:
        self.source.add(f"if {' or '.join(conditions)}: return general(operands, cubes, elements)")

    def _check_scalar(self, at: int, parameter: Parameter) -> None:
        dtype, constant = parameter.dtype, self.source.constant
        if dtype.is_float:
            limit = OVERFLOW[dtype]
            is_plain = f"type(o{at}) is float and {constant(-limit)} < o{at} < {constant(limit)}"
        else:
            is_plain = f"type(o{at}) is int and {int(dtype.min)} <= o{at} <= {min(int(dtype.max), I64.max)}"
        self.source.add(f"if not ({is_plain}): o{at} = scalar(o{at}, {constant(dtype)}, {constant(parameter.name)})")

    def _check_tensor(self, at: int, parameter: Parameter) -> None:
        self.source.add(f"l{at} = o{at}.layout{'.flat' if parameter.flat else ''}", f"a{at} = o{at}.address")
        conditions = [f"l{at} is None"] if parameter.flat else []
        conditions += [
            f"l{at}.direct_key != {self.source.constant(expected_key(parameter))}",
            f"a{at} & {parameter.dtype.itemsize - 1}",
        ]
        if parameter.mutable:
            conditions += [f"not o{at}.is_writable", f"o{at}.layout.may_repeat"]
        self._decline_if(*conditions)

    def _check_overlaps(self) -> None:
        constant, tensors = self.source.constant, self._tensors
        is_written = [parameter.mutable for parameter in tensors.values()]
        if any(is_written) and len(tensors) > 1:
            sweep = f"find_overlap([{', '.join(f'o{at}' for at in tensors)}], {constant(is_written)})"
            if len(tensors) <= _MAX_PAIRED:
                spans_meet = " or ".join(
                    f"-l{second}.span < a{second} + l{second}.low - a{first} - l{first}.low < l{first}.span"
                    for first, second in combinations(tensors, 2)
                    if tensors[first].mutable or tensors[second].mutable
                )
                sweep = f"({spans_meet}) and {sweep}"
            self._decline_if(sweep)
        all_fixed, fixed_written = Spans(self._fixed.values()), Spans(self._fixed_written)
        for at, parameter in tensors.items():
            if others := all_fixed if parameter.mutable else fixed_written:
                self._decline_if(f"{constant(others.overlap)}(o{at})")

    def _find_grid(self) -> None:
        add, units = self.source.add, self._signature.units
        add(f"if type(cubes) is int and elements is None and 0 <= cubes <= {I64.max}: x, y, z = cubes, 1, 1")
        if units:
            is_plain = f"type(elements) is int and cubes is None and 0 <= elements <= {I64.max}"
            add(f"elif {is_plain}: x, y, z = (elements + {units - 1}) // {units}, 1, 1")
        add("else: x, y, z = grid(cubes, elements)")

    def _find_library(self) -> None:
        """That of the first tensor, which allocates the results."""
        first = min([*self._tensors, *self._fixed], default=None)
        if first is None or not self._signature.results:
            self.source.add("library = None")
            return
        layout = self.source.constant(self._fixed[first].layout) if first in self._fixed else f"l{first}"
        self.source.add(f"library = {layout}.library")
        self._decline_if("library and not library.can_allocate()")

    def _note_writes(self) -> None:
        for at, parameter in self._tensors.items():
            if parameter.mutable:
                self.source.add(f"if l{at}.library: l{at}.library.note_writes([o{at}])")
        for library in {given.layout.library for given in self._fixed_written}:
            if library:
                written = [given for given in self._fixed_written if given.layout.library is library]
                self.source.add(f"{self.source.constant(library.note_writes)}({self.source.constant(written)})")

    def write(self, run: Callable[..., list[object]]) -> Run:
        signature, add = self._signature, self.source.add
        is_kernel = signature.is_kernel
        self._decline_if("is_profiled()", *[] if is_kernel else ["cubes is not None", "elements is not None"])
        add(f"[{', '.join(f'o{at}' for at in self._free)}] = operands")
        for at, parameter in self._free.items():
            check = self._check_tensor if at in self._tensors else self._check_scalar
            check(at, parameter)
        self._check_overlaps()
        self._find_library()
        values = [f"a{at}, l{at}.packed" if at in self._tensors else f"o{at}" for at in self._free]
        sizes = [
            str(sum(given.layout.count for given in self._fixed.values())),
            *(f"l{at}.count" for at in self._tensors),
        ]
        if is_kernel:
            self._find_grid()
            values.append("x, y, z")
            sizes.append("x * y * z")
        # Python's compiler recurses on each term of a sum.
        size = " + ".join(sizes) if len(sizes) <= _MAX_PAIRED else f"sum([{', '.join(sizes)}])"
        add(
            f"try: results = {self.source.constant(run)}([{', '.join(values)}], {size}, library)",
            "except RudacError as error: note_failure(error, operands); raise",
        )
        self._note_writes()
        if signature.results or signature.returns_tuple:
            add("return tuple(results)" if signature.returns_tuple else "return results[0]")
        return self.source.function("(operands, cubes, elements)")


def direct_call(signature: Signature, executor: CpuExecutor, fixed: Mapping[int, Argument], fallback: Fallback) -> Run:
    """`fixed` has the bound arguments, which have been checked, by their positions."""
    return _Writer(signature, fixed, fallback).write(executor.prepare(fixed).run)
