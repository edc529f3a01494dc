"""The interpreter takes most combinations of attention's options, as it compiles nothing."""

import numpy as np
import pytest

from tests.fuzz.random_attention import in_one_call
from tests.support.attention import FAR


@pytest.fixture(params=["as written", "compiled"])
def run(request, op_device):
    """Both passes, with scale 1. For a device, the options take one form, so that one variant serves all cases."""

    def both(q, k, v, grad=None, causal=False, align="bottom_right", window=(None, None), **options):
        arrays = np.ones_like(q) if grad is None else grad, q, k, v
        if request.param == "as written":
            return in_one_call(
                *arrays, scale=1, causal=causal, align=align, window=window, **options, device="interpret"
            )
        shift = (k.shape[1] - q.shape[1]) * (align == "bottom_right")
        usual = {"window": (FAR if window[0] is None else window[0], 0 if causal else FAR), "softcap": 1e9}
        for side, x, first in ("q", q, shift), ("k", k, 0):
            usual[f"{side}_documents"] = np.zeros(x.shape[:2], np.int64)
            usual[f"{side}_positions"] = usual[f"{side}_documents"] + np.arange(x.shape[1]) + first
        return in_one_call(*arrays, scale=1, **usual | options, device=op_device)

    return both
