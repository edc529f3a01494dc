"""Each stated limit takes what is just under it, and refuses what is just past it, or far past it, with a remedy."""

import textwrap

import numpy as np
import pytest

import rudac as rd
from benchmarks import compile_time
from rudac import Array, Comptime, Mut
from rudac.dsl.state import trace
from rudac.dsl.tracer import statements
from rudac.jit import building
from rudac.lower import budget
from rudac.targets import cpus
from tests.fuzz.mutant_corpus import subject_of
from tests.fuzz.mutants import arguments, compile_for, define, watchdog

TARGETS = ["cpu", "vulkan:plane32", "cuda:sm_80"]
CPUS = [f"cpu:{name}" for name in cpus.CPUS]

FUNCTIONS = """
@rd.func
def descend(depth):
    return descend(depth - 1) if depth else 0

@rd.func
def fork(depth):
    return fork(depth - 1) + fork(depth - 1) if depth else 0
"""


def kernel(body, role="launch"):
    return define(subject_of(role, "\n" + textwrap.indent(body, "    "), FUNCTIONS))


def lower(body, target="cpu", units=None):
    """Everything up to IREE. The watchdog ends a runaway before it takes the machine's memory."""
    with watchdog(60):
        compile_for(kernel(body), {"units": units}, target)


def ids_after(body):
    x, out, ids, n = arguments()
    with watchdog(60):
        kernel(body)(x, out, ids, n, cubes=1, device="interpret")
    return ids.tolist()


def refusal(message, body, target="cpu", units=None, kind=rd.CompileError):
    with pytest.raises(kind, match=message) as caught:
        lower(body, target, units)
    assert caught.value.remedy
    assert not isinstance(caught.value, rd.CompileError) or caught.value.location.file == "<mutant>"
    return caught.value


def unrolled(*counts, body="out[0, 0] += 1"):
    return "".join(f"{' ' * at}for _ in rd.unroll({count}):\n" for at, count in enumerate(counts)) + "      " + body


#: What the tracer takes, and then the message with which it refuses each of the rest.
TRACED = {
    "unrolling": (
        unrolled(4096, body="pass"),
        "more than 4096 elements",
        unrolled(4097),
        unrolled(10**12),
        "for _ in rd.zeros(4097): pass",
        "(0,) * 4097",
        "[k for k in range(10**12)]",
        "sum(range(10**12))",
    ),
    "calls": ("descend(30)", "nested more than 32 deep", "descend(31)", "descend(10**12)", "descend(n)"),
    "statements": (
        unrolled(24, 4096, body="pass"),
        "more than 100000 statements",
        unrolled(25, 4096),
        unrolled(4096, 4096, 4096),
        unrolled(16, 16, 16, 16, 16),
    ),
    "endless loops": ("while n: n -= 1", "never ends", "while 1 < 2: n += 1"),
    "integers": (
        "(1 << 13_999) + 10**4096",
        "too large for any type",
        "1 << 14_000",
        "2**10**9",
        "1 << 10**12",
        "(2**4000)**4000",
        "k = 3\n" + unrolled(64, body="k *= k"),
    ),
    "sequences": (
        "'a' * 300_000",
        "more than 300000 items",
        "'a' * 300_001",
        "10**12 * b'a'",
        "(0,) * 4096 * 4096",
        "(0,) * 10**12",
        *("k = (0,)\n" + unrolled(64, body=step) for step in ("k += k", "k = (*k, *k)")),
        "k = 'a'\n" + unrolled(64, body="k = f'{k}{k}'"),
    ),
    "comprehensions": (
        "[[0 for _ in range(64)] for _ in range(64)]",
        "more than 300000 items",
        "[0 for _ in range(4096) for _ in range(4096) for _ in range(4096)]",
    ),
    "nesting": (
        "if n == 1: return\n" * 30 + "out[0, 0] = n" + " + n" * 100,
        "nests too deeply",
        "n" + " + n" * 1000,
        "if n == 1: return\n" * 1000,
    ),
    "tiles": (
        "rd.zeros(2**22, bool)",
        "more than 4194304 elements",
        "rd.zeros(2**22 + 1)",
        "x.load((0, 0), (2**20, 2**20))",
        "rd.arange(10**30)",
        "rd.zeros((2**20, 1)) + rd.zeros(2**20)",
        "rd.zeros((2**20, 1)) @ rd.zeros((1, 2**20))",
        "rd.concatenate((rd.zeros(2**22),) * 2)",
    ),
    "axes": ("rd.zeros((1,) * 64) + 1", "more than 64 axes", "rd.zeros((1,) * 65)", "x[(None,) * 4096]"),
}


@pytest.mark.parametrize("limit", TRACED)
def test_the_tracer_has_a_limit(limit):
    under, message, *past = TRACED[limit]
    lower(under)
    for at, body in enumerate(past):
        refusal(message, body, TARGETS[at % len(TARGETS)])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("most", [4000, pytest.param(budget.FUNCTION_SIZE, marks=pytest.mark.slow)])
def test_a_kernel_has_limited_instructions(most, target, monkeypatch):
    monkeypatch.setattr(budget, "FUNCTION_SIZE", most)
    lower(unrolled(most // 80, body="out[0, _] += 1"), target)
    folding = unrolled(most // 20, body="t -= t.sum(axis=1, keepdims=True)")
    for body in (
        unrolled(most // 20, body="out[0, _] += x[_, n]"),
        f"t = x.load((0, 0), (256, 256))\n{folding}\nout.store((0, 0), t)",
    ):
        with pytest.raises(rd.CompileError, match=f"kernel 'subject' comes to more than {most:,} instructions"):
            lower(body, target)


def test_a_program_has_limited_instructions_unless_the_user_allows_more(monkeypatch):
    program = kernel(unrolled(20, body="out += _"), "program")
    monkeypatch.setattr(budget, "MODULE_SIZE", 2000)
    with pytest.raises(rd.CompileError, match="program 'subject' comes to more than 2,000 instructions"):
        compile_for(program, {}, "cpu")
    monkeypatch.setenv("RUDAC_CODE_LIMIT", "many")
    with pytest.raises(rd.CompileError, match="RUDAC_CODE_LIMIT must be"):
        compile_for(program, {}, "cpu")
    monkeypatch.setenv("RUDAC_CODE_LIMIT", "20")
    compile_for(program, {}, "cpu")


def test_a_program_has_limited_operations(monkeypatch):
    monkeypatch.setattr(trace, "MAX_OPERATIONS", 40)
    compile_for(kernel(unrolled(20, body="out += x * _"), "program"), {}, "cpu")
    with pytest.raises(rd.CompileError, match=r"(?s)more than 40 operations.*hint: loop"):
        compile_for(kernel(unrolled(21, body="out += x * _"), "program"), {}, "cpu")


def test_calls_of_a_shared_program_count_as_statements():
    source = "@rd.program\ndef split(depth: Comptime[int]):\n    if depth: split(depth - 1); split(depth - 1)"
    with watchdog(60), pytest.raises(rd.CompileError, match="more than 100000 statements"):
        compile_for(define(subject_of("program", "\n    split(30)", source)), {}, "cpu")


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "size"),
    [("mixed", 300), *(pytest.param(name, 1000, marks=pytest.mark.slow) for name in ("mixed", "fusable", "unfusable"))],
)
def test_a_long_program_has_few_kernels(name, size, monkeypatch):
    class Lowered(Exception):
        pass

    def stop(mlir, *flags):
        assert mlir.count("hal.executable private") < 60
        raise Lowered

    monkeypatch.setattr(building, "_compiler", stop)
    with pytest.raises(Lowered):
        compile_time.prepare(name, size)()


def test_a_long_row_of_branches_keeps_what_a_loop_carries():
    body = "a, b = 0, 1\nfor _ in range(n):\n" + textwrap.indent(
        unrolled(150, body="a, b = b, (a + b + ids[1]) % 1000"), " "
    )
    x, out, ids, n = arguments()
    a, b = 0, 1
    for _ in range(150 * n):
        a, b = b, (a + b + int(ids[1])) % 1000
    kernel(body + "\nids[0] = a")(x, out, ids, n, cubes=1)
    assert ids[0] == a


@pytest.mark.parametrize("most", [1000, pytest.param(statements.MAX_STATEMENTS, marks=pytest.mark.slow)])
def test_inlined_statements_count(most, monkeypatch):
    monkeypatch.setattr(statements, "MAX_STATEMENTS", most)
    refusal(f"more than {most} statements", "fork(30)")


@pytest.mark.parametrize(
    "inner",
    [
        "if i == 0:\n    for j in rd.unroll(50): ids[0] += 1",
        "for j in rd.unroll(50 * (i == 0)): ids[0] += 1",
        "for j in rd.unroll(50): ids[0] += 1\nbreak",
        "for j in rd.unroll(count): ids[0] += 1\ncount = 0",
    ],
)
def test_trips_that_never_come_do_not_count(inner):
    assert ids_after("count = 50\nfor i in rd.unroll(2048):\n" + textwrap.indent(inner, "  "))[0] == 50


def test_static_visits_a_shared_operand_once():
    assert ids_after(unrolled(64, body="n = n * n % 1000") + "\nids[0] = rd.static(n)")[0] == pow(3, 2**64, 1000)


def test_a_step_past_the_end_may_be_any_size():
    assert ids_after("ids.store(0, rd.arange(7, 11)[::10**30])")[:2] == [7, 1]


def carrying(rows, columns):
    return f"t = x.load((0, 0), ({rows}, {columns}))\nfor _ in range(n): t *= t\nout.store((0, 0), t)"


def test_a_cube_has_limited_memory_for_tiles():
    lower(carrying(1024, 1024))
    refusal("a cube has 8192", carrying(2048, 1025))


@pytest.mark.parametrize("target", TARGETS[1:])
def test_a_gpu_has_limited_registers_for_tiles(target):
    copy = "out.store((0, 0), x.load((0, 0), {}))".format
    lower(copy((512, 512)), target)
    for body in copy((512, 513)), carrying(2048, 2048):
        refusal("too large for the registers", body, target, kind=rd.DeviceError)


def reserving(space, size):
    return f"array = rd.{space}({size}, i32)\nrd.sync_cube()\narray[n] = 1\nids[0] = array[ids[1]]"


@pytest.mark.parametrize("space", ["local", "shared"])
@pytest.mark.parametrize("target", [*TARGETS, *CPUS])
def test_local_and_shared_memory_is_limited(space, target):
    machine = rd.runtime.devices.named_machine(target)
    local = 64 << 10 if machine.is_gpu else (8 << 20) // machine.plane_dim
    most = (local if space == "local" else machine.shared_bytes) // 4
    lower(reserving(space, most), target, machine.plane_dim)
    for size in most + 1, 2**24, 2**24 + 1, (2**40, 2**40):
        error = refusal(None, reserving(space, size), target, machine.plane_dim, (rd.CompileError, rd.DeviceError))
        assert error.remedy.startswith("use smaller")
    refusal("between 1 and", reserving(space, 0), target, 1)


@rd.launch
def reserve(make: Comptime, size: Comptime[int], x: Mut[Array[int]]):
    array = make(size, int)
    array[x[rd.CUBE_POS]] = 1
    x[rd.CUBE_POS] = array[size - 1]


@pytest.mark.parametrize("make", [rd.local, rd.shared])
def test_the_largest_array_has_its_last_element(make):
    size = ((8 << 20) // rd.device("cpu").plane_dim if make is rd.local else 4 << 20) // 8
    for room in 4, 1 << 20:  # On the caller, and on the workers.
        reserve(make, size, x := np.full(room, size - 1), cubes=4, units=1, device="cpu")
        assert (x[:4] == 1).all()


@pytest.mark.parametrize("target", TARGETS)
def test_a_cube_has_limited_units(target):
    most = rd.runtime.devices.named_machine(target).max_units
    lower("ids[rd.UNIT_POS] = 1", target, most)
    for units in most + 1, (most, 2), 10**30:
        refusal(f"at most {most} here", "pass", target, units, rd.ArgumentError)


@pytest.mark.parametrize(("target", "most"), [("cpu", 31), ("vulkan:plane32", 15), ("cuda:sm_80", 15)])
def test_a_kernel_has_limited_tensors(target, most):
    def using(count):
        source = f"@rd.launch\ndef use(all: tuple[(Mut[Array[f32]],) * {count}]):\n    for one in all: one[0] = 1\n"
        body = f"\n    use([rd.empty(1, f32) for _ in rd.unroll({count})], cubes=1)"
        compile_for(define(subject_of("program", body, source)), {}, target)

    using(most)
    for count in most + 1, 100:
        with pytest.raises(rd.CompileError, match=rf"(?s)uses {count} tensors.*hint: stack"):
            using(count)


@pytest.mark.parametrize("device", ["interpret", "cpu"])
def test_a_grid_is_limited(device):
    subject = kernel("pass")
    for cubes in 2**31, 2**64, (2**16, 2**15), (2**62, 2**62, 2**62):
        with pytest.raises(rd.ArgumentError, match="at most 2147483647: for more work, loop in each cube"):
            subject(*arguments(), cubes=cubes, device=device)


@pytest.mark.parametrize("target", TARGETS)
def test_a_constant_grid_is_refused_before_it_is_compiled(target):
    def launching(cubes):
        source = subject_of("program", f"\n    idle(cubes={cubes})", "@rd.launch\ndef idle(): pass")
        compile_for(define(source), {}, target)

    launching(2**31 - 1)
    with pytest.raises(rd.ArgumentError, match="loop in each cube"):
        launching(2**31)
