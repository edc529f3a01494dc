from itertools import combinations

import numpy as np

from rudac.runtime.calls.overlaps import Spans, find_overlap
from rudac.runtime.operands import numpy_operand


def test_the_sweep_and_the_search_agree_with_a_test_of_each_pair():
    random, memory = np.random.default_rng(0), np.zeros(200, np.float32)
    verdicts = set()
    for _ in range(400):
        views = [
            memory[start : start + length][::step]
            for start, length, step in zip(
                *random.integers([[0], [0]], [[200], [30]], (2, 6)), random.choice([1, 2, -3, 7], 6), strict=True
            )
        ]
        tensors, is_written = [numpy_operand(view, "x") for view in views], list(random.random(6) < 0.3)
        sharing = {pair for pair in combinations(range(6), 2) if np.shares_memory(views[pair[0]], views[pair[1]])}
        wrong = {(first, second) for first, second in sharing if is_written[first] or is_written[second]}
        found = find_overlap(tensors, is_written)
        assert (is_written[found[0]] and tuple(sorted(found)) in wrong) if found else not wrong
        if views[0].size:
            assert Spans(tensors[1:]).overlap(tensors[0]) == any(first == 0 for first, _ in sharing)
        verdicts.add(bool(found))
    assert verdicts == {False, True}
