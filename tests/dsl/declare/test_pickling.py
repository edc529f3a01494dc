"""Whatever a decorator makes can be pickled and copied."""

import copy
import functools
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32
from tests.support import ROOT


@rd.func
def increment(x):
    return x + 1


@rd.struct
class Affine:
    slope: f32

    def apply(self, x):
        return self.slope * x

    @staticmethod
    def identity(x):
        return x


@rd.launch
def bump(x: Mut[Tensor[f32]]):
    x[0] += 1


def plain(x: Tensor[f32], step: Comptime[int] = 1):
    return x + step


@rd.autotune([{"step": 2}])
@rd.program
def tuned(x: Tensor[f32], step: Comptime[int] = 3):
    return x + step


def twice(run, x, **options):
    return run(run(x, **options), **options)


def doubled(function):
    @rd.func
    @functools.wraps(function)
    def wrapper(x):
        return 2 * function(x)

    return wrapper


@doubled
@rd.func
def wrapped(x):
    return x + 5


def power(exponent, dtype=f32):
    import math

    @rd.func
    def repeated(x, count=exponent):
        return x * repeated(x, count - 1) if count else math.cos(0)

    @rd.program
    def program(x: "Tensor[dtype]", offset: Comptime[int] = exponent):
        return repeated(x) + offset

    return program


def applying(function):
    @rd.program
    def program(x: Tensor[f32]):
        return function(x)

    return program


#: Programs that no name leads to, and what each makes of 3.
NAMELESS = {
    "renamed": (rd.program(plain), 4),
    "with a wrapper": (rd.program(plain, wrapper=twice), 5),
    "tuned later": (rd.autotune([{"step": 4}])(rd.program(plain)), 7),
    "under a tuned one": (tuned.kernel, 6),
    "closure": (power(2), 11),
    "function under a wrapper": (applying(wrapped.__wrapped__.__wrapped__), 8),
    "wrapper made later": (applying(doubled(increment)), 8),
}


@pytest.mark.parametrize(
    "thing", [increment, Affine, Affine.apply, Affine.identity, bump, tuned, wrapped, rd.sigmoid], ids=repr
)
def test_what_has_a_name_comes_back_as_itself(thing):
    assert pickle.loads(pickle.dumps(thing)) is copy.copy(thing) is copy.deepcopy(thing) is thing


def test_every_op_comes_back_as_itself():
    ops = [getattr(rd.ops, name) for name in rd.ops.__all__]
    assert pickle.loads(pickle.dumps(ops)) == ops


def test_a_struct_and_its_bound_method():
    struct, method = pickle.loads(pickle.dumps((made := Affine(3), made.apply)))
    assert struct.slope == 3 and method(2) == 6


@pytest.mark.parametrize("name", NAMELESS)
def test_what_has_no_name_is_made_again(name):
    program, wanted = NAMELESS[name]
    again = pickle.loads(pickle.dumps(program))
    assert again(np.float32([3]), device="interpret") == [wanted] and again.__name__ == program.__name__


def test_a_kernel_keeps_its_options():
    again = pickle.loads(pickle.dumps(rd.launch(bump.__wrapped__, checked=False, flush_denormals=True)))
    assert (again._definition.checked, again._definition.flush_denormals) == (False, True)


def test_they_run_in_another_process():
    code = (
        "import pickle, sys, numpy as np\n"
        "for program, wanted in pickle.load(sys.stdin.buffer):\n"
        "    assert program(np.float32([3]), device='interpret') == [wanted], program"
    )
    code = f"import sys; sys.path[:0] = {[str(ROOT)]}\n{code}"
    data = pickle.dumps([*NAMELESS.values(), (tuned, 5)])
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
