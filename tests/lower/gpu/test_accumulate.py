"""Folding a sum into a product, from text to text."""

from rudac.lower.gpu.accumulate import fold_accumulators
from tests.support.passes import check


def test_a_product_takes_the_place_of_the_sum_that_is_its_only_user():
    check(
        fold_accumulators,
        """
          %t = load %x, i64(0), i64(0), f32(0.0) : T
        - %p = dot %t, %t : T
          %u = exp %t : T
        - %sum = add %u, %p : T
        + %sum = dot %t, %t, %u : T
          %again = add %sum, %t : T
        """,
    )


def test_a_product_that_is_used_twice_or_in_a_loop_stays():
    check(
        fold_accumulators,
        """
          %t = load %x, i64(0), i64(0), f32(0.0) : T
          %p = dot %t, %t : T
          %twice = add %p, %p : T
          %q = dot %t, %t : T
          for i64(0), %n, i64(1) (%i: i64) {
            %sum = add %t, %q : T
            yield bool(true)
          }
        """,
    )
