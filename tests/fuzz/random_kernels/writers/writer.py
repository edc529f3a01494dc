"""What the writers of kernels share: making choices, and laying out lines.

Every choice shrinks towards its first option, so that is always one that ends the recursion.
"""

import re
from contextlib import contextmanager


class Writer:
    """`choices.below(n)` gives a number, and `choices.together(write)` marks choices that may shrink as one."""

    def __init__(self, choices):
        self.choices, self.lines, self.functions, self.depth, self.serial = choices, [], [], 1, 0

    def pick(self, *options):
        return options[self.choices.below(len(options))]

    def between(self, low, high):
        return self.pick(*sorted(range(low, high + 1), key=abs))

    def one_in(self, count):
        return self.choices.below(count) == count - 1

    def form(self, *templates, **fields):
        """One of the templates, filled in. A field that is a function is drawn only if it is used, and then once."""

        def fill(match):
            if callable(fields[match[1]]):
                fields[match[1]] = self.choices.together(fields[match[1]])
            return str(fields[match[1]])

        return re.sub(r"\{(\w+)\}", fill, self.pick(*templates))

    def fresh(self, prefix):
        self.serial += 1
        return f"{prefix}{self.serial}"

    def line(self, text):
        self.lines += ["    " * self.depth + part for part in text.split("\n")]

    def block(self, count):
        """Up to `count` of the subclass's `statements()`."""
        before = len(self.lines)
        for _ in range(count):
            self.choices.together(lambda: self.pick(lambda: None, *self.statements())())
        if len(self.lines) == before:
            self.line("pass")

    @contextmanager
    def scope(self, **state):
        """Set attributes until the block ends."""
        outer = {name: getattr(self, name) for name in state}
        vars(self).update(state)
        yield
        vars(self).update(outer)

    def nested(self, head, **state):
        self.line(head)
        return self.scope(depth=self.depth + 1, **state)

    @contextmanager
    def function(self, head, **state):
        """The lines go to a function that comes before the one being written."""
        with self.scope(lines=[head], depth=1, **state):
            yield
            self.functions.append("\n".join(self.lines))

    def module(self, *endings):
        return "\n\n\n".join(["from tests.fuzz.random_kernels.library import *", *self.functions, *endings]) + "\n"
