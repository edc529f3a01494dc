"""Launches inside `torch.compile`, which would otherwise go on to trace rudac's own Python."""

import sys
from collections.abc import Callable
from functools import cache

_ADVICE = "a rudac launch cannot be part of a graph: make a custom op of its program with rudac.torch.op(program)"


@cache
def _frame_hook_reader() -> Callable[[], object]:
    """torch has had it since 2.6."""
    return getattr(sys.modules["torch"]._C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)


def is_compiling() -> bool:
    """Whether torch is reading the caller's bytecode, or has given up on that and would read each function it calls."""
    if "torch._dynamo" not in sys.modules:
        return False
    return sys.modules["torch"].compiler.is_dynamo_compiling() or callable(_frame_hook_reader()())


def outside_graph(function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """End the graph, and call the function as Python does. With `fullgraph=True`, torch raises the advice."""
    torch = sys.modules["torch"]
    torch._dynamo.graph_break(msg=_ADVICE)
    return torch.compiler.disable(function)(*args, **kwargs)
