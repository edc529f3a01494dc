"""The Python function that stands for a traced call: its guards, and then its segments and steps in turn."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from rudac.torch._transformers.fusion.graph import (
    Result,
    Step,
    Value,
    Weight,
    assignment,
    base_of,
    expression,
    values_in,
)
from rudac.torch._transformers.fusion.segments import Segment
from rudac.torch._transformers.fusion.tracing.recorder import Recorder
from rudac.torch._transformers.fusion.weights import Matrix

#: What a plan returns for a call that could not be traced.
UNFUSED = object()


def _segments(recorder: Recorder, matrices: Mapping[int, Matrix]) -> dict[int, Segment]:
    """By stage. Each gives what the steps, the later segments and the caller need of it."""
    trace = recorder.trace
    needed: defaultdict[int, dict[Result, None]] = defaultdict(dict)

    def need(tree: object) -> None:
        for value in map(base_of, values_in(tree)):
            if isinstance(value, Result):
                needed[value.stage][value] = None

    need([trace.returned, *[(step.arguments, step.keywords) for step in trace.steps]])
    segments = {}
    for stage in range(max(needed, default=-1), -1, -1):
        if needed[stage]:
            segments[stage] = Segment(list(needed[stage]), trace.aliases, matrices, recorder.device)
            need(segments[stage].inputs)
    return segments


class _Writer:
    def __init__(self, recorder: Recorder, matrices: Mapping[int, Matrix]) -> None:
        self._add, self._constant = recorder.source.add, recorder.source.constant
        self._segments = _segments(recorder, matrices)
        self._made: set[Value] = set()

    def expression(self, tree: object) -> str:
        """It first adds the lines for the weights and the views in the tree."""
        for value in values_in(tree):
            if value in self._made:
                continue
            self._made.add(value)
            if isinstance(value, Weight):
                self._add(f"v{value.number} = {self._constant(value.tensor)}")
            elif isinstance(value, Result) and value.operation.is_view:
                self.expression(value.arguments)
                self._add(assignment(value, self._constant))
        return expression(tree, self._constant)

    def run_segments(self, before: float) -> None:
        for stage in sorted(stage for stage in self._segments if stage < before):
            segment = self._segments.pop(stage)
            sizes = "".join(f"n{symbol}, " for symbol in segment.symbols)
            call = f"{self._constant(segment)}(({sizes}), {self.expression(tuple(segment.inputs))})"
            self._add(f"{self.expression(segment.outputs)} = {call}")

    def take_step(self, step: Step) -> None:
        self.run_segments(before=step.stage)
        function = self.expression(step.function) + (f".{step.method}" if step.method else "")
        arguments = [*map(self.expression, step.arguments), f"**{self.expression(dict(step.keywords))}"]
        if step.more_keywords is not None:
            arguments.append(f"**{self.expression(step.more_keywords)}")
        self._add(f"{self.expression(step.results)} = {function}({', '.join(arguments)})")


def write(recorder: Recorder, leaves: int, is_whole: bool, matrices: Mapping[int, Matrix]) -> Callable[..., object]:
    """The function takes the module, and the `leaves` of its arguments."""
    source = recorder.source
    source.add(*recorder.trace.guards)
    if is_whole:
        writer = _Writer(recorder, matrices)
        for step in recorder.trace.steps:
            writer.take_step(step)
        writer.run_segments(before=float("inf"))
        source.add(f"return {writer.expression(recorder.trace.returned)}")
    else:
        source.add(f"return {source.constant(UNFUSED)}")
    return source.function(f"({', '.join(f'v{number}' for number in range(1 + leaves))})")
