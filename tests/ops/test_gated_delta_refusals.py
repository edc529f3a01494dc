"""The arguments that the gated delta rule refuses."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import ops
from tests.support.delta_rule import sample

RULES = ops.gated_delta_rule, ops.chunk_gated_delta_rule


def floats(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


REFUSALS = [
    ({"q": floats(1, 6, 2)}, "'q' must have 4 axes"),
    ({"k": floats(1, 5, 2, 3)}, "'k' must have the shape"),
    ({"k": floats(1, 6, 2, 3, dtype=np.float16)}, "'k' holds f16"),
    ({"q": floats(1, 6, 2, 0), "k": floats(1, 6, 2, 0)}, "between 1 and"),
    ({"q": floats(1, 6, 3, 3), "k": floats(1, 6, 3, 3)}, "must divide"),
    ({"q": floats(1, 7, 2, 3), "k": floats(1, 7, 2, 3)}, "length of 'q'"),
    ({"g": floats(1, 6, 2)}, "'g' must have the shape"),
    ({"g": floats(1, 6, 4, 2)}, "'g' must have the shape"),
    ({"g": floats(1, 6, 2, 3)}, "'g' must have the shape"),
    ({"beta": floats(1, 6, 4, 1)}, "'beta' must have the shape"),
    ({"beta": floats(1, 6, 4, dtype=np.int32)}, "'beta' holds i32"),
    ({"initial_state": floats(1, 4, 2, 3)}, "'initial_state' must have the shape"),
    ({"initial_state": floats(1, 4, 3, 2, dtype=np.float16)}, "must hold f32"),
    ({"layout": "sbhd"}, "'layout'"),
    ({"scale": np.nan}, "'scale' must be finite"),
    *(({"chunk_size": size}, "chunk_size") for size in (0, -4, 2.5, True, "8")),
    *(
        ({"cu_seqlens": np.int32(ends)}, "'cu_seqlens' must")
        for ends in ([1, 6], [0, 5], [0, 7], [0, 4, 2, 6], [], [[0, 6]])
    ),
    ({"cu_seqlens": np.uint8([0, 4, 2, 6])}, "never fall"),
    ({"cu_seqlens": np.float32([0, 6])}, "'cu_seqlens' holds f32"),
    ({"cu_seqlens": [0, 6]}, "'cu_seqlens' must be an array"),
    ({"cu_seqlens": np.int32([0, 2, 6]), "initial_state": floats(1, 4, 3, 2)}, "'initial_state' must have the shape"),
    ({"grad": floats(1, 5, 4, 2)}, "'grad' must have the shape"),
    ({"grad_state": floats(4, 3, 2)}, "'grad_state' must have the shape"),
    ({"state": floats(2, 4, 3, 2)}, "'state' must have the shape"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_refusals(changes, message):
    arrays, (grad, _) = sample(1, 6, key=3, value=2)
    usual = dict(zip(("q", "k", "v", "g", "beta", "state", "grad"), (*arrays, grad), strict=True))
    before = arrays[5].copy()
    candidates = (*RULES, ops.gated_delta_rule_update, ops.gated_delta_rule_backward)
    takers = [op for op in candidates if changes.keys() <= inspect.signature(op).parameters.keys()]
    for op in takers[0], takers[-1]:
        arguments = {name: x for name, x in (usual | changes).items() if name in inspect.signature(op).parameters}
        with pytest.raises(rd.ArgumentError, match=message):
            op(**arguments, device="interpret")
    assert_array_equal(arrays[5], before)


def test_packed_sequences_need_a_batch_of_one():
    with pytest.raises(rd.ArgumentError, match="batch size must be 1"):
        ops.gated_delta_rule(*sample(2, 3)[0][:5], cu_seqlens=np.int32([0, 3, 6]), device="interpret")
