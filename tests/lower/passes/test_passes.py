"""Each pass, from text to text."""

import re
from functools import partial
from textwrap import dedent

from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.ir.verify import verify
from rudac.lower.cpu.passes.choices import Cost, cheapest
from rudac.lower.cpu.passes.fuse import fuse
from rudac.lower.cpu.passes.layout import choose_layouts
from rudac.lower.cpu.passes.loads import borrow_loads, delay_loads, prefetch_loads
from rudac.lower.cpu.passes.scratch import plan_scratch
from rudac.lower.cpu.passes.trim import trim_edges
from rudac.lower.cpu.passes.widen import widen_products
from rudac.lower.passes.bounds import prove_bounds
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.lower.passes.launches import flatten_grids, sink_scalars
from rudac.targets.cpus import TARGETS

AVX2 = TARGETS["x86-64-v3"]


def kernel(body):
    """A launch with the row-major views %x and %y. In `body`, T0 and T1 are square tiles with those lanes."""
    body = re.sub(r"\bT(\d)\b", r"tile<f32, 32x32, lanes \1>", re.sub(r"\bT\b", "tile<f32, 32x32>", body))
    return parse(f"""program "p" (%a: buffer<f32>, %b: buffer<f32>, %n: i64) {{
        launch %n, i64(1), i64(1) <name = "k"> {{
        %x = view %a, bool(true), i64(0), %n, %n, %n, i64(1) : view<f32, 2>
        %y = view %b, bool(true), i64(0), %n, %n, %n, i64(1) : view<f32, 2>
        {body.strip()}
        yield
        }}
        yield
        }}""")


def check(step, text, make=kernel):
    """Lines that start with - are only in the input, and those with + only in the output."""
    lines = dedent(text).splitlines()
    before, after = (make("\n".join(line.lstrip("+-") for line in lines if line[:1] != other)) for other in "+-")
    step(before)
    verify(before)
    assert to_text(before) == to_text(after)


def test_dead_code_goes_even_when_a_loop_carries_it():
    check(
        remove_dead_code,
        """
        - %unused = read %x, %n, %n : f32
        - %dead, %sum = for i64(0), %n, i64(1), %n, f32(0.0) : i64, f32 (%i: i64, %d: i64, %s: f32) {
        + %sum = for i64(0), %n, i64(1), f32(0.0) : f32 (%i: i64, %s: f32) {
        -   %d2 = mul %d, %d : i64
            %e = read %x, %i, %i : f32
            %s2 = add %s, %e : f32
        -   yield bool(true), %d2, %s2
        +   yield bool(true), %s2
          }
          write %y, %n, %n, %sum
        """,
    )


def test_a_kernel_computes_its_own_views_and_position():
    def step(program):
        for run in (flatten_grids, sink_scalars, remove_dead_code):
            run(program)

    check(
        step,
        """
          program "p" (%a: buffer<i64>, %n: i64, %m: i64) {
        -   %x = view %a, bool(true), i64(0), %n, i64(1) : view<i64, 1>
        -   launch %n, %m, i64(1) <name = "k"> {
        -     %row = cube_pos <axis = 1> : i64
        -     %rows = cube_count <axis = 1> : i64
        -     write %x, %row, %rows
        +   %cubes = mul %n, %m : i64
        +   launch %cubes, i64(1), i64(1) <name = "k"> {
        +     %x = view %a, bool(true), i64(0), %n, i64(1) : view<i64, 1>
        +     %flat = cube_pos : i64
        +     %number = cast %flat : u32
        +     %across = cast %n : u32
        +     %down = cast %m : u32
        +     %rest = floordiv %number, %across : u32
        +     %narrow = mod %rest, %down : u32
        +     %row = cast %narrow : i64
        +     write %x, %row, %m
              yield
            }
            yield
          }""",
        make=lambda text: parse(text.strip()),
    )


def test_a_product_converts_each_operand_once():
    check(
        widen_products,
        """
          %h = broadcast f16(1.0) : tile<f16, 32x32>
        + %w = cast %h : T
        - %p = dot %h, %h : T
        + %p = dot %w, %w : T
        """,
    )


def test_the_operand_that_a_loop_does_not_change_is_the_one_transposed():
    check(
        partial(choose_layouts, target=AVX2),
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


def test_choices_are_not_greedy():
    same = {(0, 0): 0, (0, 1): 5, (1, 0): 5, (1, 1): 0}
    costs = [
        Cost(("a",), {(0,): 0, (1,): 1}),
        Cost(("a", "b"), same),
        Cost(("b", "c"), same),
        Cost(("c",), {(0,): 3, (1,): 0}),
    ]
    assert cheapest(dict.fromkeys("abc", (0, 1)), costs) == dict.fromkeys("abc", 1)


def test_only_what_two_nests_need_is_kept():
    check(
        fuse,
        """
          %t = load %x, i64(0), i64(0), f32(0.0) : T1
          %u = add %t, f32(1.0) : T1
        - %e = exp %u : T1
        + %once = exp %u : T1
        + %e = keep %once : T1
          %m = reduce %e <kind = "add", axis = 0> : tile<f32, 32, lanes 0>
          %v = mul %e, %e : T1
          store %y, i64(0), i64(0), %v, bool(true)
        """,
    )


LOOP = """
  %zero = keep %nothing : T1
  %c = for i64(0), %n, i64(32), %zero : T1 (%i: i64, %acc: T1) {
"""
LOOP = "\n  %nothing = broadcast f32(0.0) : T1" + LOOP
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
KEPT = "    %next = keep %sum : T1"


def test_a_product_shares_its_nest_with_the_sum():
    check(
        fuse, LOOP + LOADS + PRODUCT.replace("    %sum", "+   %sum") + f"- %next = add %acc, %p : T1\n+{KEPT}" + ENDING
    )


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
        partial(borrow_loads, target=AVX2),
        """
          %l = load %y, i64(0), i64(0), f32(0.0) : T1
        - %r = load %x, i64(0), i64(0), f32(0.0) : T1
        + %r = load %x, i64(0), i64(0), f32(0.0) <borrow = true> : T1
        - %p = dot %l, %r : T1
        + %p = dot %l, %r <panel = true> : T1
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
    check(prefetch_loads, LOOP + LOADS + PRODUCT + ahead + KEPT + ENDING)


def test_only_an_axis_that_nothing_reads_across_is_trimmed():
    program = kernel("""
        %t = load %x, i64(0), i64(0), f32(0.0) : T1
        %m = reduce %t <kind = "add", axis = 1> : tile<f32, 32, lanes 0>
        store %y, i64(0), i64(0), %t, bool(true)
    """)
    trim_edges(program)
    trims = [[limit.const for limit in op.args] for op in program.body.walk() if op.name == "trim"]
    assert trims == [[None, 32], [None, 32]]


def test_a_carried_tile_is_updated_in_place():
    (launch,) = kernel(LOOP + LOADS + PRODUCT + KEPT + ENDING).launches()
    offsets = plan_scratch(launch, AVX2).offsets
    places = {offset for tile, offset in offsets.items() if not tile.op or tile.op.name != "load"}
    assert (len(places), len(set(offsets.values()))) == (1, 3)


def test_only_what_is_certain_to_be_in_range_loses_its_check():
    check(
        prove_bounds,
        """
          for i64(0), %n, i64(1) (%i: i64) {
        -   %diagonal = read %x, %i, %i : f32
        +   %diagonal = read %x, %i, %i <safe = true, in_bounds = true> : f32
            %next = add %i, i64(1) : i64
            %before = sub %i, i64(1) : i64
            %past = read %x, %i, %next : f32
            %under = read %x, %before, %i : f32
            %last = le %n, %next : bool
            if %last {
              write %y, %next, %i, %past
              yield
            } {
        -     write %y, %next, %i, %past
        +     write %y, %next, %i, %past <safe = true, in_bounds = true>
              yield
            }
            yield bool(true)
          }
        """,
    )
