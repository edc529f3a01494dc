"""Picks one option for each of many variables so that a sum of costs, each over a few of them, is least."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

#: A variable that would tie together more combinations than this is settled on its own.
_MAX_TABLE = 256


class Cost(NamedTuple):
    variables: tuple[Hashable, ...]
    table: dict[tuple[int, ...], float]

    def given(self, chosen: dict[Hashable, int]) -> float:
        return self.table[tuple(chosen[variable] for variable in self.variables)]


def cheapest(options: dict[Hashable, list[int]], costs: list[Cost]) -> dict[Hashable, int]:
    """Eliminates variables one at a time, which is exact unless the graph is dense. Ties go to the earlier option."""
    options = dict(options)
    touching: defaultdict[Hashable, dict[int, Cost]] = defaultdict(dict)

    def add(cost: Cost) -> None:
        for variable in cost.variables:
            touching[variable][id(cost)] = cost

    def combinations(variables: tuple[Hashable, ...]) -> list[dict[Hashable, int]]:
        rows = itertools.product(*(options[variable] for variable in variables))
        return [dict(zip(variables, row, strict=True)) for row in rows]

    def best(variable: Hashable, own: list[Cost], chosen: dict[Hashable, int]) -> tuple[float, int]:
        totals = [(sum(cost.given({**chosen, variable: pick}) for cost in own), pick) for pick in options[variable]]
        return min(totals, key=lambda total: total[0])

    for cost in costs:
        add(cost)
    eliminated = []
    for variable in sorted(options, key=lambda variable: (len(options[variable]) > 1, len(touching[variable]))):
        own = list(touching.pop(variable).values())
        if math.prod(len(options[other]) for other in {v for cost in own for v in cost.variables}) > _MAX_TABLE:
            options[variable] = [best(variable, [cost for cost in own if {*cost.variables} == {variable}], {})[1]]
        for cost in own:
            for other in cost.variables:
                touching[other].pop(id(cost), None)
        # A variable with one option does not tie its neighbours to each other.
        for tied in [own] if len(options[variable]) > 1 else [[cost] for cost in own]:
            others = tuple(dict.fromkeys(other for cost in tied for other in cost.variables if other != variable))
            add(Cost(others, {tuple(row.values()): best(variable, tied, row)[0] for row in combinations(others)}))
        eliminated.append((variable, own))
    chosen: dict[Hashable, int] = {}
    for variable, own in reversed(eliminated):
        neighbours = {other: chosen[other] for cost in own for other in cost.variables if other != variable}
        chosen[variable] = best(variable, own, neighbours)[1]
    return chosen
