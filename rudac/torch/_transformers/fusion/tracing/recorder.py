"""A trace in the making: its values, its symbols, and the guards under which it holds."""

import itertools
from collections.abc import Callable, Iterable, Mapping

import torch

from rudac.runtime.calls.source import Source
from rudac.torch._custom_ops.registry import PLAIN_TENSORS
from rudac.torch._transformers.fusion.graph import Operation, Result, Step, TensorValue, Trace, Value, Weight, values_in
from rudac.torch._transformers.fusion.sizes import ONE, Extent, Shape, give_up_unless, quotient

#: What a plan returns for a call that its guards refuse.
MISS = object()
FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_OTHER_TYPES = torch.bool, torch.int32, torch.int64


class Recorder:
    def __init__(self, weights: Iterable[torch.Tensor], device: torch.device) -> None:
        self.trace = Trace()
        self.source = Source(MISS=MISS)
        self.device = device
        self._numbers = itertools.count()
        self._stage = 0
        #: The value of each symbol in the call that is being traced.
        self._sizes: list[int] = []
        self._weights = {id(weight): weight for weight in weights}
        self._used_weights: dict[int, Weight] = {}

    def new_value(self) -> Value:
        return Value(next(self._numbers))

    def new_tensor(self, dtype: torch.dtype, shape: Shape) -> TensorValue:
        return TensorValue(next(self._numbers), dtype, shape)

    def guard(self, condition: str) -> None:
        self.trace.guards.append(f"if not ({condition}): return MISS")

    def weight(self, tensor: torch.Tensor) -> Weight:
        """Any other real tensor, such as a global, could change unnoticed."""
        give_up_unless(id(tensor) in self._weights and type(tensor) in PLAIN_TENSORS)
        give_up_unless(tensor.dtype in FLOATS and tensor.layout == torch.strided and tensor.device == self.device)
        if id(tensor) not in self._used_weights:
            shape = tuple(map(Extent, tensor.shape))
            self._used_weights[id(tensor)] = Weight(next(self._numbers), tensor.dtype, shape, tensor)
        return self._used_weights[id(tensor)]

    def argument(self, value: Value, example: torch.Tensor, first_static: int) -> TensorValue:
        """Guard a tensor that the call was given. Its axes before `first_static` may have other sizes later."""
        name, constant = f"v{value.number}", self.source.constant
        give_up_unless(type(example) in PLAIN_TENSORS)
        is_dense = example.layout == torch.strided and not example.is_nested
        self.guard(f"({name}.layout is {constant(torch.strided)} and not {name}.is_nested) is {is_dense}")
        give_up_unless(is_dense)
        self.guard(f"{name}.dtype is {constant(example.dtype)} and {name}.device == {constant(example.device)}")
        give_up_unless(example.dtype in FLOATS + _OTHER_TYPES and example.device == self.device)
        self.trace.guards.append(f"shape = {name}.shape")
        self.guard(f"len(shape) == {example.ndim}")
        shape = []
        for axis, size in enumerate(example.shape):
            if size < 2 or axis >= first_static:
                self.guard(f"shape[{axis}] == {size}")
                shape.append(Extent(size))
            else:
                self.guard(f"(n{len(self._sizes)} := shape[{axis}]) >= 2")
                shape.append(Extent(1, (len(self._sizes),)))
                self._sizes.append(size)
        give_up_unless(example.numel())
        return TensorValue(value.number, example.dtype, tuple(shape))

    def compare(self, comparison: Callable[[int, int], bool], left: Extent, right: Extent) -> bool:
        """The answer in this call, with a guard that it is the same in later ones."""
        left, right = self.canonical(left), self.canonical(right)
        answer = comparison(left.evaluated(self._sizes), right.evaluated(self._sizes))
        if left != right and (left.symbols or right.symbols):
            self.guard(f"{self.source.constant(comparison)}({left.source()}, {right.source()}) is {answer}")
        return answer

    def canonical(self, extent: Extent) -> Extent:
        return extent.renamed(self.trace.aliases)

    def same(self, left: Extent, right: Extent) -> Extent:
        """Two sizes that torch would require to be equal."""
        give_up_unless(self.compare(int.__eq__, left, right))
        left, right = self.canonical(left), self.canonical(right)
        if left != right and left.factor == right.factor and len(left.symbols) == len(right.symbols) == 1:
            earlier, later = sorted(left.symbols + right.symbols)
            aliases = self.trace.aliases
            aliases.update({symbol: earlier for symbol, name in aliases.items() if name == later} | {later: earlier})
        return self.canonical(left if right.symbols else right)

    def divide(self, whole: Extent, part: Extent) -> Extent:
        """Each argument has its own symbol for the batch, so one that `whole` lacks is taken for its first equal."""
        own = self.canonical(whole).symbols
        for symbol in self.canonical(part).symbols:
            if symbol not in own and (equals := [x for x in own if self._sizes[x] == self._sizes[symbol]]):
                self.same(Extent(1, (symbol,)), Extent(1, (equals[0],)))
        return quotient(self.canonical(whole), self.canonical(part))

    def broadcast(self, *shapes: Shape) -> Shape:
        sizes = []
        for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE):
            size = ONE
            for extent in extents:
                if extent != ONE:
                    size = extent if size == ONE else self.same(size, extent)
            sizes.append(size)
        return tuple(reversed(sizes))

    def apply(self, operation: Operation, dtype: torch.dtype, shape: Shape, *arguments: object) -> Result:
        give_up_unless(operation.is_view or dtype in FLOATS)
        return Result(next(self._numbers), dtype, shape, operation, arguments, self._stage)

    def step(
        self,
        function: Callable[..., object] | Value,
        method: str | None,
        arguments: tuple[object, ...],
        keywords: Mapping[str, object],
        results: Value | tuple[Value, ...],
        more_keywords: Value | None = None,
    ) -> None:
        """One that is given no tensor, such as a counter's, need not wait for the operations before it."""
        if any(isinstance(value, TensorValue) for value in values_in([arguments, keywords])):
            self._stage += 1
        self.trace.steps.append(Step(function, method, arguments, keywords, results, self._stage, more_keywords))
