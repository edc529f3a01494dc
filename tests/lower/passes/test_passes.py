"""The passes that serve every target, from text to text."""

from functools import partial

from rudac.ir.text.parser import parse
from rudac.lower.passes.bounds import prove_bounds
from rudac.lower.passes.checks import end_faulty_loops, insert_checks, number_sites
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.lower.passes.launches import flatten_grids, limit_tensors, sink_scalars
from rudac.targets.named import NAMED
from tests.support.passes import check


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


def test_only_what_is_certain_to_be_in_range_loses_its_check():
    check(
        prove_bounds,
        """
          for i64(0), %n, i64(1) (%i: i64) {
        -   %diagonal = read %x, %i, %i : f32
        +   %diagonal = read %x, %i, %i <in_bounds = true> : f32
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
        +     write %y, %next, %i, %past <in_bounds = true>
              yield
            }
            yield bool(true)
          }
        """,
    )


def test_a_condition_is_checked_once():
    def step(program):
        number_sites(program)
        insert_checks(program)

    check(
        step,
        """
          %i = cube_pos : i64
        + %nonzero = ne %n, i64(0) : bool
        + check %nonzero <site = 0, problem = "integer division by zero">
          %row = floordiv %i, %n : i64
          %column = mod %i, %n : i64
        - write %y, %row, %column, f32(1.0)
        + write %y, %row, %column, f32(1.0) <site = 1>
        """,
    )


def test_a_while_loop_that_can_fault_gives_up():
    check(
        partial(end_faulty_loops, machine=NAMED["cuda:sm_80"]),
        """
          for i64(0), i64(9223372036854775807), i64(1) (%i: i64) {
            %e = read %x, %i, %i <site = 0> : f32
            %more = eq %e, f32(0.0) : bool
        -   yield %more
        +   %late = le i64(1024), %i : bool
        +   %faulted = faulted : bool
        +   %stop = and %late, %faulted : bool
        +   %go = not %stop : bool
        +   %both = and %more, %go : bool
        +   yield %both
          }
        """,
    )


def test_a_new_tensor_has_to_fit_a_device_with_small_buffers():
    machine = NAMED["vulkan:plane32"]
    message = f"a new tensor can take at most {machine.buffer_bytes} bytes on this device"
    check(
        partial(limit_tensors, machine=machine),
        f"""
          program "p" (%n: i64) {{
        +   %fits = le %n, i64({machine.buffer_bytes // 4}) : bool
        +   require %fits <message = "{message}">
            %new = alloc %n : buffer<f32>
            yield
          }}""",
        make=lambda text: parse(text.strip()),
    )
