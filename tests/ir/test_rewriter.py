"""Where a rewriter puts ops, and which ops it visits."""

from rudac.ir.accessors import Loop, launches
from rudac.ir.core import INDEX, Op, constant
from rudac.ir.rewriter import Rewriter, erase_ops, rewrite, rewrite_host
from tests.support.passes import check, kernel

LOOP = """
    %a1 = neg %n : i64
    for i64(0), %n, i64(1) (%i: i64) {
      %a2 = abs %i : i64
      yield bool(true)
    }
"""


def test_ops_are_visited_in_program_order():
    program = kernel(LOOP)
    assert [op for op, _ in rewrite(program.body)] == list(program.body.walk())
    assert [op.name for op, _ in rewrite_host(program)] == ["launch", "yield"]


def test_new_ops_keep_their_order_and_are_not_visited():
    def step(program):
        for op, rewriter in rewrite(program.body):
            if op.name == "neg":
                rewriter.insert_after(Op("neg", [op.result], [INDEX]))
                rewriter.apply("neg", rewriter.apply("abs", op.args[0]))
                rewriter.insert_after(Op("not", [op.result], [INDEX]))

    check(
        step,
        """
        + %first = abs %n : i64
        + %second = neg %first : i64
          %m = neg %n : i64
        + %third = neg %m : i64
        + %fourth = not %m : i64
        """,
    )


def test_an_op_is_hoisted_through_the_parent():
    def step(program):
        for op, rewriter in rewrite(program.body):
            if op.name == "abs":
                rewriter.erase()
                rewriter.parent.insert(op)

    check(
        step,
        """
        + %m = abs %n : i64
          for i64(0), %n, i64(1) (%i: i64) {
        -   %m = abs %n : i64
            %sum = add %i, %m : i64
            yield bool(true)
          }
        """,
    )


def test_an_expression_is_reused_only_where_it_is_in_scope():
    def doubling(order):
        def step(program):
            rewriter = Rewriter(launches(program)[0].body)
            for op in order(rewriter):
                if op.name == "neg":
                    op.args = [rewriter.apply("mul", op.args[0], constant(2))]

        return step

    text = """
        - %p = neg %n : i64
        - %q = neg %n : i64
        + %twice = mul %n, i64(2) : i64
        + %p = neg %twice : i64
    """
    check(doubling(iter), text + "    + %q = neg %twice : i64")
    check(doubling(reversed), text + "    + %again = mul %n, i64(2) : i64\n        + %q = neg %again : i64")


def test_the_regions_of_an_erased_op_are_not_visited():
    visited = []
    for op, rewriter in rewrite(kernel(LOOP).body):
        visited.append(op.name)
        if op.name == "for":
            rewriter.erase()
    assert "abs" not in visited and visited[-2:] == ["yield", "yield"]


def test_ops_are_erased_at_any_depth():
    (launch,) = launches(kernel(LOOP))
    erase_ops(launch.body, lambda op: op.name in ("view", "neg", "abs"))
    (loop,) = launch.body.statements
    assert not Loop(loop).body.statements
