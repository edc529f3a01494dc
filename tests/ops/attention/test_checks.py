"""Arguments that the backward pass and the streaming steps refuse."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import ops
from tests.support.attention import SIZE


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


Q, K, LSE = zeros(2, 3, 4, SIZE), zeros(2, 5, 2, SIZE), zeros(2, 4, 3)
LABELS = {"q_documents": zeros(2, 3, dtype=int), "k_documents": zeros(2, 5, dtype=int)}


@pytest.mark.parametrize(
    "changes",
    [
        *({"window": window, "align": "top_left"} for window in (3, (1,), (-1, 0), (None, -2), (1.5, 0))),
        {"window": (1, 1)},
        *({"softcap": cap} for cap in (0, -1, math.nan, math.inf)),
        {"scale": math.nan},
        *({"dropout": rate} for rate in (-0.1, 1.1, math.nan, None)),
        *({name: number} for name in ("seed", "offset") for number in (-1, 2**64, 0.5)),
        *({"mask": x} for x in (zeros(3, 5), zeros(5, 3, dtype=bool), zeros(1, 1, 1, 3, 5, dtype=bool))),
        *({"bias": x} for x in (zeros(3, 5, dtype=bool), zeros(2, 3, 5), 1.0)),
        {"k_documents": LABELS["k_documents"]},
        *({"q_documents": x, "k_documents": LABELS["k_documents"]} for x in (zeros(2, 3), zeros(3, dtype=int))),
        {"k_positions": zeros(2, 3, dtype=int)},
        {"score_mod": lambda score, b, h, i, j: score},
        {"bias_grad": True},
        {"alibi_grad": True},
        *({"alibi_slopes": zeros(*shape), "align": "top_left"} for shape in ((), (2,), (1, 4), (2, 4, 5))),
        {"alibi_slopes": zeros(4)},
        *({name: x} for name in ("grad", "out") for x in (K, Q[0], Q.astype(np.float16))),
        *({"lse": x} for x in (LSE.swapaxes(1, 2), LSE[0], LSE.astype(np.float16))),
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_refusal_names_the_parameter(changes):
    name = next(iter(changes))
    with pytest.raises(rd.ArgumentError, match=f"'{name}" if name != "grad" else "'grad'|'q'"):
        ops.attention_backward(
            **{"grad": Q, "q": Q, "k": K, "v": K, "out": Q, "lse": LSE} | changes, device="interpret"
        )


@pytest.mark.parametrize(
    "changes",
    [{"k_start": -1}, {"k_start": 5}, {"k_total": 2**61}, {"q_start": 1}, {"head_total": 3}, {"state": Q.copy()}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_refused_step_changes_nothing(changes):
    state = np.ones((2, 4, 3, SIZE + 2), np.float32)
    arguments = {"state": state, "q": Q, "k": K, "v": K, "k_start": 0, "k_total": 9} | changes
    with pytest.raises(rd.ArgumentError, match=f"'{next(iter(changes))}'"):
        ops.attention_step(**arguments, device="interpret")
    assert_array_equal(state, 1)
