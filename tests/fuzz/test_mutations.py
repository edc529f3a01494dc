"""Mutated source and IR text only ever give rudac's own errors. `mutants.py` says how to try many more."""

import pytest

from tests.fuzz.mutant_corpus import CORPUS
from tests.fuzz.mutants import GPUS, check_ir, check_source, ir_corpus, ir_mutant, source_mutant

# A bundle collects every test file, and does not carry Hypothesis.
hypothesis = pytest.importorskip("hypothesis")
given, note = hypothesis.given, hypothesis.note

#: Hypothesis's own choices favour the first of every list, and a mutant is a small change that needs no shrinking.
RANDOMS = hypothesis.strategies.randoms(use_true_random=True)
OUTCOMES = {"success", "not defined", "CompileError", "ArgumentError", "DeviceError", "KernelFault"}


def examples(count):
    return hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[*hypothesis.HealthCheck],
    )


@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus_is_valid(name):
    compiled = "CompileError" if name == "prints" else "success"
    assert check_source(*CORPUS[name], GPUS[0]) == ["success", compiled, compiled]


@examples(150)
@given(RANDOMS)
def test_mutated_source(rng):
    source, grid = source_mutant(rng)
    note(source)
    assert {*check_source(source, grid, rng.choice(GPUS))} <= OUTCOMES


@pytest.mark.long
@examples(4)
@given(RANDOMS)
def test_iree_compiles_a_mutant_that_is_accepted(rng):
    gpu, mutants = rng.choice(GPUS), iter(lambda: source_mutant(rng), None)
    source, grid = next(mutant for mutant in mutants if check_source(*mutant, gpu)[1:] == ["success"] * 2)
    note(source)
    assert check_source(source, grid, gpu, through_iree=True)[1:] == ["success"] * 2


def test_the_corpus_survives_its_text_form():
    assert {outcome for text in ir_corpus() for outcome in check_ir(text)} == {"success"}


@examples(150)
@given(RANDOMS)
def test_mutated_ir(rng):
    note(text := ir_mutant(rng))
    assert {*check_ir(text)} <= {"success", "CompileError"}
