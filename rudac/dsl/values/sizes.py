"""Which sizes are known to be equal, or to broadcast, from the checks that a program has made so far.

This spares checks, and lets the operands of a tensor op share one value for a size, which is how the lowering knows
that an axis is not broadcast.
"""

from rudac.dsl.state.facts import SizeSet
from rudac.dsl.state.trace import current
from rudac.dsl.values.kinds import Condition
from rudac.dsl.values.operators import apply
from rudac.ir.accessors import Branch, carried
from rudac.ir.core import INDEX, Value


def representative(size: Value) -> Value:
    """The one value that stands for all the sizes that are known to equal this one."""
    equal = current().facts.equal
    while (other := equal.get(size.key)) is not None:
        size = other
    return size


def known_equal(a: Value, b: Value) -> bool:
    return a is b or representative(a).key == representative(b).key


def same(a: Value, b: Value) -> Condition:
    return known_equal(a, b) or apply("eq", a, b)


def parts(size: Value) -> SizeSet:
    """The sizes that were broadcast to give this one, or else itself."""
    facts = current().facts
    return facts.parts.get(size.key) or 1 << facts.bits.setdefault(size.key, len(facts.bits))


def _covered(size: Value) -> SizeSet:
    return parts(size) | current().facts.covered.get(size.key, 0)


def covers(wide: Value, size: Value) -> bool:
    """Whether `size` is known to be `wide` or 1."""
    if known_equal(wide, size) or representative(size).const == 1:
        return True
    covered = _covered(wide) | _covered(representative(wide))
    return any(parts(other) & ~covered == 0 for other in (size, representative(size)))


def note_covers(wide: Value, size: Value) -> None:
    current().facts.covered[wide.key] = _covered(wide) | _covered(size)


def note_broadcast(result: Value, a: Value, b: Value) -> None:
    facts = current().facts
    union = parts(a) | parts(b)
    facts.broadcasts[union] = result
    if result.const is None:
        facts.parts[result.key] = union
    note_covers(result, a)
    note_covers(result, b)


def _note_equal(a: Value, b: Value) -> None:
    # A constant stands for the others, and otherwise the oldest does.
    first, second = sorted(map(representative, (a, b)), key=lambda size: (size.const is None, size.serial))
    if second is not first and second.const is None:
        current().facts.equal[second.key] = first
        note_covers(first, second)


def _conjuncts(flag: Value) -> list[Value]:
    """The operands of an `&`, or of an `and`, which has become a choice between its right side and false."""
    if op := flag.defined_by("and"):
        return op.args
    if op := flag.defined_by("select"):
        condition, yes, no = op.args
    elif op := flag.defined_by("if"):
        condition = Branch(op).condition
        yes, no = carried(op)[op.results.index(flag)].sources
    else:
        return []
    return [condition, yes] if no.const is False else []


def assume(condition: Value) -> None:
    """Note that a condition holds from here on, with all that it is a conjunction of."""
    required = current().facts.required
    pending = [condition]
    while pending:
        flag = pending.pop()
        if flag.const is not None or flag in required:
            continue
        required[flag] = None
        pending += _conjuncts(flag)
        if (op := flag.defined_by("eq")) and op.args[0].type == INDEX:
            _note_equal(*op.args)
