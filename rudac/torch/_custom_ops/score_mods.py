"""How a `score_mod` goes through the dispatcher.

A schema has no type for a function, so it travels as an integer key. The function may read globals that change between
the forward and the backward pass, so a digest of the code that it compiles to travels with the key.
"""

import hashlib
import secrets
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

import rudac as rd
from rudac.dsl.declare.definitions import Func
from rudac.dsl.state.guards import Guards
from rudac.ir.text.printer import to_text
from rudac.jit.kernel import Kernel, device_for
from rudac.runtime import sections
from rudac.runtime.interop.arrays import operand
from rudac.torch._custom_ops.deferred import has_deferred_changes, mark_constant


class _Digest(NamedTuple):
    value: int
    #: The value stands for as long as these hold.
    guards: Guards


_keys: WeakKeyDictionary[Func, int] = WeakKeyDictionary()
_by_key: WeakValueDictionary[int, Func] = WeakValueDictionary()
#: These are kept alive, because a graph holds only their keys, and may be run at any time.
_in_graphs: set[Func] = set()
#: For each function, by the type of the scores and the device.
_digests: WeakKeyDictionary[Func, dict[tuple[object, torch.device], _Digest]] = WeakKeyDictionary()
#: Before 2.7, torch does not say. A graph that it exports is then refused when it runs in another process.
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


@mark_constant
def _register(score_mod: Func, address: int, is_compiling: bool) -> int:
    """The function's key. `address` makes `torch.compile` guard on the function's identity."""
    is_recorded = torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if is_compiling or is_recorded:
        _in_graphs.add(score_mod)
    key = _keys.get(score_mod)
    if key is None:
        # It is random, so that a key which reaches another process names nothing there.
        key = secrets.randbits(62)
        _by_key[key] = score_mod
        _keys[score_mod] = key
    return key


def key_of(score_mod: object) -> int | None:
    if score_mod is None:
        return None
    if not isinstance(score_mod, Func):
        raise rd.ArgumentError("'score_mod' must be a function marked @rd.func")
    if _is_exporting():
        raise rd.ArgumentError(
            "torch.export cannot carry a 'score_mod', which is Python of this process",
            "pass a 'bias', or make an artifact of attention with rd.compile",
        )
    if torch.compiler.is_dynamo_compiling() and has_deferred_changes(score_mod):
        torch._dynamo.graph_break()  # The compiled code changes something that the score_mod reads.
    return _register(score_mod, id(score_mod), torch.compiler.is_compiling())


def named_by(key: int) -> Func:
    score_mod = _by_key.get(key)
    if score_mod is None:
        raise rd.ArgumentError("'score_mod' must be given through rudac.torch.ops.attention, in this process")
    return score_mod


def find(key: int | None) -> Func | None:
    """The inverse of `key_of`."""
    return None if key is None else named_by(key)


def _apply(
    scores: rd.Mut[rd.Array[rd.Float]], score_mod: rd.Comptime[Callable[..., float]], b: int, h: int, i: int, j: int
) -> None:
    scores[0] = rd.cast(rd.elementwise(score_mod, scores[0], b, h, i, j), scores.dtype)


#: The smallest kernel that uses a `score_mod`. It is only ever traced.
_PROBE = Kernel(_apply, "launch")


def _trace_digest(score_mod: Func, dtype: type[float], q: Tensor) -> _Digest:
    machine = device_for([operand(q, "q")], None).machine
    arguments = rd.Spec((1,), dtype), score_mod, rd.i64, rd.i64, rd.i64, rd.i64
    with sections.compiling.entered():
        traced = _PROBE._trace(arguments, machine, None, ahead_of_time=True)
    code = hashlib.sha256(to_text(traced.program).encode())
    # Seven bytes fit in an int64.
    return _Digest(int.from_bytes(code.digest()[:7]), traced.guards)


def digest(score_mod: Func, q: Tensor) -> int:
    """A hash of the code that the function would compile to now, in attention on `q`."""
    dtype = rd.f64 if q.dtype == torch.float64 else rd.f32
    known = _digests.setdefault(score_mod, {})
    found = known.get((dtype, q.device))
    if found is None or not found.guards.hold():
        found = known[dtype, q.device] = _trace_digest(score_mod, dtype, q)
    return found.value


def require_unchanged(score_mod: Func, q: Tensor, before: int) -> None:
    if digest(score_mod, q) != before:
        raise rd.ArgumentError(
            f"the score_mod '{score_mod._definition.name}' reads something that has changed since the forward pass",
            "give each value a function of its own, as a closure does, or change it after the backward pass",
        )
