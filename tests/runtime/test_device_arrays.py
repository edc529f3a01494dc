"""Arrays from `rd.to_device`."""

import copy
import pickle

import numpy as np
import pytest

import rudac as rd


@rd.launch
def mark(x: rd.Mut[rd.Array[rd.f32]]):
    x[0] = 5


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
@pytest.mark.parametrize("place", ["interpret", "cpu"])
def test_a_launch_on_a_copy_leaves_the_original_alone(duplicate, place):
    original = rd.to_device(np.zeros(2, np.float32), place)
    copied = duplicate(original)
    mark(copied, cubes=1)
    assert (original.numpy().tolist(), copied.numpy().tolist()) == ([0, 0], [5, 0])
