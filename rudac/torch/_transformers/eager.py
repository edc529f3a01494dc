"""Whether a model's own "eager" function is the attention that rudac computes. Each model brings its own.

The function is run on small trial inputs, and compared with a reference.
"""

import dis
import inspect
from itertools import product
from types import FunctionType

import torch
from torch import Tensor

from rudac.torch._arguments import Arguments
from rudac.torch._transformers.convention import SCORE_OPTIONS

#: Every such function starts with the module, the queries, the keys, the values and the mask.
_FIXED_PARAMETERS = 5
#: Keywords that a function may take, but that must change nothing in the trials.
_OTHER_OPTIONS = frozenset({"dropout", "is_causal", "sliding_window"})
#: The sizes of the trial inputs.
_HEADS, _QUERIES, _KEYS, _FEATURES = 4, 6, 7, 8


class _Layer:
    """It stands in for the attention module, and has only the attributes whose meaning is known."""

    def __init__(self, groups: int, training: bool, sinks: Tensor) -> None:
        self.num_key_value_groups = groups
        self.head_dim = _FEATURES
        self.training = training
        self.sinks = sinks

    def __getattr__(self, name: str) -> None:
        # `getattr` with a default would swallow an AttributeError.
        raise LookupError(name)


def _expected(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, options: Arguments) -> Tensor:
    k, v = (x.repeat_interleave(_HEADS // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * options.get("scaling", _FEATURES**-0.5)
    if "softcap" in options:
        scores = (scores / options["softcap"]).tanh() * options["softcap"]
    scores = scores + options.get("position_bias", 0) + mask
    lse = scores.logsumexp(3, keepdim=True)
    if "s_aux" in options:
        lse = lse.logaddexp(options["s_aux"][:, None, None])
    return ((scores - lse).exp() @ v).transpose(1, 2)


def _agrees(eager: FunctionType, heeded: frozenset[str], groups: int) -> bool:
    """Whether the function heeds these options and no others, with `groups` heads of queries to each head of keys."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    # The large queries show any limit on the scores.
    q = normal(2, _HEADS, _QUERIES, _FEATURES) * torch.logspace(-0.5, 2, _QUERIES, dtype=torch.float64)[:, None]
    k, v = normal(2, 2, _HEADS // groups, _KEYS, _FEATURES)
    mask = normal(2, 1, _QUERIES, _KEYS)
    bias = normal(1, _HEADS, _QUERIES, _KEYS)
    sinks = normal(_HEADS)
    values = {"scaling": 0.3, "position_bias": bias, "softcap": 3.0, "s_aux": sinks}
    options = {name: values[name] for name in heeded}
    for training in False, True:
        ignored = {"scaling": 0.3, "dropout": 0.0 if training else 0.5, "is_causal": True, "sliding_window": 2}
        try:
            out, _ = eager(_Layer(groups, training, sinks), q.clone(), k.clone(), v.clone(), mask, **ignored | options)
            if not torch.allclose(out.double(), _expected(q, k, v, mask, options), rtol=0, atol=1e-4):
                return False
        except Exception:  # It is the model's code, and wants something that the stand-ins lack.
            return False
    return True


def _reads(function: FunctionType, variable: str | None) -> bool:
    """Whether the function's code uses a local variable."""
    for instruction in dis.get_instructions(function):
        if instruction.opcode in dis.haslocal + dis.hasfree:
            # Some instructions load two variables at once.
            names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            if variable in names:
                return True
    return False


def score_options(eager: object) -> frozenset[str] | None:
    """The `SCORE_OPTIONS` that `eager` heeds. None if it may do anything else."""
    if not isinstance(eager, FunctionType):
        return None
    arguments = inspect.getargs(eager.__code__)
    named = frozenset(arguments.args[_FIXED_PARAMETERS:])
    if not named <= SCORE_OPTIONS | _OTHER_OPTIONS or _reads(eager, arguments.varkw):
        return None
    options = named & SCORE_OPTIONS
    # Most functions read the sinks from their module.
    if "sinks" in eager.__code__.co_names:
        options |= {"s_aux"}
    # A model may be under construction on the meta device.
    with torch.device("cpu"), torch.no_grad():
        # Some functions cannot group heads, and some take a scale that they do not use.
        for heeded, groups in product([options, options - {"scaling"}], [2, 1]):
            if _agrees(eager, heeded, groups):
                return heeded
    return None
