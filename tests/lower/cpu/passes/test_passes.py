"""The CPU's passes, from text to text."""

from functools import partial

from rudac.ir.accessors import launches
from rudac.lower.cpu.passes.borrow import borrow_loads
from rudac.lower.cpu.passes.fuse import fuse
from rudac.lower.cpu.passes.layout import choose_layouts
from rudac.lower.cpu.passes.minimise import Cost, minimise
from rudac.lower.cpu.passes.motion import delay_loads
from rudac.lower.cpu.passes.prefetch import prefetch_loads
from rudac.lower.cpu.passes.scratch import plan_scratch
from rudac.lower.cpu.passes.trim import trim_edges
from rudac.lower.cpu.passes.widen import widen_products
from rudac.targets.cpus import CPUS
from tests.support.passes import check, kernel

AVX2 = CPUS["x86-64-v3"]


def test_a_product_converts_each_operand_once():
    check(
        partial(widen_products, cpu=AVX2),
        """
          %h = broadcast f16(1.0) : tile<f16, 32x32>
        + %w = cast %h : T
        - %p = dot %h, %h : T
        + %p = dot %w, %w : T
        """,
    )


def test_the_operand_that_a_loop_does_not_change_is_the_one_transposed():
    check(
        partial(choose_layouts, cpu=AVX2),
        """
        - %q = load %x, i64(0), i64(0), f32(0.0) : T
        + %loaded = load %x, i64(0), i64(0), f32(0.0) : T1
        + %q = relayout %loaded : T0
          for i64(0), %n, i64(32) (%i: i64) {
        -   %k = load %x, %i, i64(0), f32(0.0) : T
        -   %t = transpose %k <order = [1, 0]> : T
        -   %s = dot %q, %t : T
        -   %m = reduce %s <kind = "max", axis = 1> : tile<f32, 32>
        +   %k = load %x, %i, i64(0), f32(0.0) : T1
        +   %t = transpose %k <order = [1, 0]> : T0
        +   %s = dot %q, %t : T0
        +   %m = reduce %s <kind = "max", axis = 1> : tile<f32, 32, lanes 0>
            yield bool(true)
          }
        """,
    )


def test_minimising_is_not_greedy():
    same = {(0, 0): 0, (0, 1): 5, (1, 0): 5, (1, 1): 0}
    costs = [
        Cost(("a",), {(0,): 0, (1,): 1}),
        Cost(("a", "b"), same),
        Cost(("b", "c"), same),
        Cost(("c",), {(0,): 3, (1,): 0}),
    ]
    assert minimise(dict.fromkeys("abc", (0, 1)), costs) == dict.fromkeys("abc", 1)


def test_only_what_two_nests_need_is_materialised():
    check(
        fuse,
        """
          %t = load %x, i64(0), i64(0), f32(0.0) : T1
          %u = add %t, f32(1.0) : T1
        - %e = exp %u : T1
        + %once = exp %u : T1
        + %e = materialise %once : T1
          %m = reduce %e <kind = "add", axis = 0> : tile<f32, 32, lanes 0>
          %v = mul %e, %e : T1
          store %y, i64(0), i64(0), %v, bool(true)
        """,
    )


LOOP = """
  %nothing = broadcast f32(0.0) : T1
  %zero = materialise %nothing : T1
  %c = for i64(0), %n, i64(32), %zero : T1 (%i: i64, %acc: T1) {
"""
PRODUCT = """
    %p = dot %l, %r : T1
    %sum = add %acc, %p : T1
"""
ENDING = """
    yield bool(true), %next
  }
  store %y, %n, i64(0), %c, bool(true)
"""
LOADS = """
    %l = load %x, i64(0), %i, f32(0.0) : T1
    %r = load %x, %i, i64(0), f32(0.0) : T1
"""
MATERIALISED = "    %next = materialise %sum : T1"


def test_a_product_shares_its_nest_with_the_sum():
    product = """
    %p = dot %l, %r : T1
-   %next = add %acc, %p : T1
+   %sum = add %acc, %p : T1
+   %next = materialise %sum : T1
"""
    check(fuse, LOOP + LOADS + product + ENDING)


def test_a_load_waits_for_its_use_unless_the_tensor_is_written():
    check(
        delay_loads,
        """
        - %t = load %x, i64(0), i64(0), f32(0.0) : T
          %u = load %y, i64(0), i64(0), f32(0.0) : T
          write %y, %n, %n, f32(1.0)
        + %t = load %x, i64(0), i64(0), f32(0.0) : T
          %v = add %t, %u : T
        """,
    )


def test_only_a_tensor_that_is_not_written_is_borrowed():
    check(
        partial(borrow_loads, cpu=AVX2),
        """
          %l = load %y, i64(0), i64(0), f32(0.0) : T1
        - %r = load %x, i64(0), i64(0), f32(0.0) : T1
        + %r = load %x, i64(0), i64(0), f32(0.0) <zero_copy = true> : T1
        - %p = dot %l, %r : T1
        + %p = dot %l, %r <pack_panel = true> : T1
          store %y, i64(0), i64(0), %p, bool(true)
        """,
    )


def test_a_product_prefetches_the_next_trip():
    ahead = """
+   %j = add %i, i64(32) : i64
+   prefetch %x, i64(0), %j <shape = [32, 32]>
+   %k = add %i, i64(32) : i64
+   prefetch %x, %k, i64(0) <shape = [32, 32]>
"""
    check(prefetch_loads, LOOP + LOADS + PRODUCT + ahead + MATERIALISED + ENDING)


def test_only_an_axis_that_nothing_reads_across_is_trimmed():
    program = kernel("""
        %t = load %x, i64(0), i64(0), f32(0.0) : T1
        %m = reduce %t <kind = "add", axis = 1> : tile<f32, 32, lanes 0>
        store %y, i64(0), i64(0), %t, bool(true)
    """)
    trim_edges(program, AVX2)
    trims = [[limit.const for limit in op.args] for op in program.body.walk() if op.name == "trim"]
    assert trims == [[None, 32], [None, 32]]


def test_a_carried_tile_is_updated_in_place():
    (launch,) = launches(kernel(LOOP + LOADS + PRODUCT + MATERIALISED + ENDING))
    offsets = plan_scratch(launch, AVX2).offsets
    places = {offset for tile, offset in offsets.items() if not tile.op or tile.op.name != "load"}
    assert (len(places), len(set(offsets.values()))) == (1, 3)
