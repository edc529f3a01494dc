"""Picks one option for each of many variables so that a sum of costs, each over a few of them, is least.

The method is variable elimination, which is exact unless the graph is dense.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

Variable = Hashable
Assignment = dict[Variable, int]

#: A variable whose elimination would make a table of more rows than this is settled on its own.
_MAX_TABLE_ROWS = 256


@dataclass(frozen=True, eq=False)
class Cost:
    """One term of the sum. `table` has its value for each combination of the variables' options."""

    variables: tuple[Variable, ...]
    table: Mapping[tuple[int, ...], float]

    def given(self, assignment: Assignment) -> float:
        return self.table[tuple(assignment[variable] for variable in self.variables)]


def _others(costs: list[Cost], variable: Variable) -> tuple[Variable, ...]:
    """The variables of these costs, but for that one."""
    return tuple(dict.fromkeys(other for cost in costs for other in cost.variables if other != variable))


class _Solver:
    def __init__(self, options: Mapping[Variable, Sequence[int]], costs: list[Cost]) -> None:
        self._options = dict(options)
        #: For each variable, the costs that still depend on it, as an ordered set.
        self._costs: defaultdict[Variable, dict[Cost, None]] = defaultdict(dict)
        for cost in costs:
            self._add(cost)

    def solve(self) -> Assignment:
        # Those with no choice go first, and then those with the fewest ties.
        order = sorted(self._options, key=lambda variable: (self._has_choice(variable), len(self._costs[variable])))
        eliminated = [(variable, self._eliminate(variable)) for variable in order]
        assignment: Assignment = {}
        for variable, costs in reversed(eliminated):
            others = {other: assignment[other] for other in _others(costs, variable)}
            assignment[variable] = self._best_option(variable, costs, others)
        return assignment

    def _has_choice(self, variable: Variable) -> bool:
        return len(self._options[variable]) > 1

    def _add(self, cost: Cost) -> None:
        for variable in cost.variables:
            self._costs[variable][cost] = None

    def _totals(self, variable: Variable, costs: list[Cost], others: Assignment) -> dict[int, float]:
        """The sum of the costs for each of a variable's options."""
        return {
            option: sum(cost.given({**others, variable: option}) for cost in costs)
            for option in self._options[variable]
        }

    def _best_option(self, variable: Variable, costs: list[Cost], others: Assignment) -> int:
        totals = self._totals(variable, costs, others)
        return min(totals, key=lambda option: totals[option])

    def _eliminate(self, variable: Variable) -> list[Cost]:
        """Replace a variable's costs by their least sum, as a cost over its neighbours. Returns the old ones."""
        costs = list(self._costs.pop(variable))
        neighbours = _others(costs, variable)
        for cost in costs:
            for other in cost.variables:
                self._costs[other].pop(cost, None)
        if math.prod(len(self._options[other]) for other in (variable, *neighbours)) > _MAX_TABLE_ROWS:
            own_costs = [cost for cost in costs if set(cost.variables) == {variable}]
            self._options[variable] = [self._best_option(variable, own_costs, {})]
        if self._has_choice(variable):
            self._add(self._least_sum(variable, costs))
        else:
            # A variable with one option does not tie its neighbours to each other.
            for cost in costs:
                self._add(self._least_sum(variable, [cost]))
        return costs

    def _least_sum(self, variable: Variable, costs: list[Cost]) -> Cost:
        others = _others(costs, variable)
        table = {}
        for row in itertools.product(*(self._options[other] for other in others)):
            table[row] = min(self._totals(variable, costs, dict(zip(others, row, strict=True))).values())
        return Cost(others, table)


def minimise(options: Mapping[Variable, Sequence[int]], costs: list[Cost]) -> Assignment:
    """Ties go to the earlier option."""
    return _Solver(options, costs).solve()
