"""A schema has no type for a function, so a `score_mod` travels as a key, and with a digest of what it computed."""

import hashlib
import secrets
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

import rudac as rd
from rudac.dsl.definitions import Func
from rudac.dsl.guards import Guards
from rudac.errors import ArgumentError
from rudac.ir.text.printer import to_text
from rudac.jit.kernel import Kernel, device_for
from rudac.runtime import sections
from rudac.runtime.operands import operand
from rudac.torch._arguments import require
from rudac.torch._deferred import has_deferred_changes

_keys: WeakKeyDictionary[Func, int] = WeakKeyDictionary()
_by_key: WeakValueDictionary[int, Func] = WeakValueDictionary()
#: A graph holds only keys, and may be run at any time.
_in_graphs: set[Func] = set()
_digests: WeakKeyDictionary[Func, dict[Hashable, tuple[Guards, int]]] = WeakKeyDictionary()
#: Before 2.7, torch does not say. A graph that it exports is then refused when it runs in another process.
_is_exporting = getattr(torch.compiler, "is_exporting", lambda: False)


def _enrol(score_mod: Func, address: int, is_compiling: bool) -> int:
    """`address` makes `torch.compile` guard on the function's identity."""
    is_recorded = torch.jit.is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    if is_compiling or is_recorded:
        _in_graphs.add(score_mod)
    if (key := _keys.get(score_mod)) is None:
        # It is random, so that a key which reaches another process names nothing there.
        _by_key[key := secrets.randbits(62)] = score_mod
        _keys[score_mod] = key
    return key


# What `torch.compiler.assume_constant_result` sets, without the seconds that it takes to import the compiler.
_enrol._dynamo_marked_constant = True  # type: ignore[attr-defined]


def key_of(score_mod: Any) -> int | None:
    if score_mod is None:
        return None
    require(isinstance(score_mod, Func), "'score_mod' must be a function marked @rd.func")
    if _is_exporting():
        raise ArgumentError(
            "torch.export cannot carry a 'score_mod', which is Python of this process",
            "pass a 'bias', or make an artifact of attention with rd.compile",
        )
    if torch.compiler.is_dynamo_compiling() and has_deferred_changes(score_mod):
        torch._dynamo.graph_break()  # The compiled code changes something that the score_mod reads.
    return _enrol(score_mod, id(score_mod), torch.compiler.is_compiling())


def find(key: int | None) -> Func | None:
    score_mod = None if key is None else _by_key.get(key)
    require(score_mod or key is None, "'score_mod' must be given through rudac.torch.ops.attention, in this process")
    return score_mod


def _apply(scores: rd.Mut[rd.Array[Any]], score_mod: rd.Comptime[Any], b: int, h: int, i: int, j: int) -> None:
    scores[0] = rd.cast(rd.elementwise(score_mod, scores[0], b, h, i, j), scores.dtype)


_PROBE = Kernel(_apply, "launch")


def digest(score_mod: Any, q: Tensor) -> int:
    """A hash of the code that the function would compile to now, in attention on `q`."""
    dtype = rd.f64 if q.dtype == torch.float64 else rd.f32
    known = _digests.setdefault(score_mod, {})
    if (entry := known.get((dtype, q.device))) is None or not entry[0].hold():
        machine = device_for([operand(q, "q")], None).machine
        with sections.compiling.entered():
            traced = _PROBE._trace((rd.Spec((1,), dtype), score_mod, *[rd.i64] * 4), machine, None, ahead_of_time=True)
        code = hashlib.sha256(to_text(traced.program).encode())
        entry = known[dtype, q.device] = traced.guards, int.from_bytes(code.digest()[:7])
    return entry[1]


def require_unchanged(score_mod: Any, q: Tensor, before: int) -> None:
    if digest(score_mod, q) != before:
        raise ArgumentError(
            f"the score_mod '{score_mod.__name__}' reads something that has changed since the forward pass",
            "give each value a function of its own, as a closure does, or change it after the backward pass",
        )
