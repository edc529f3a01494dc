"""Noticing that a bound argument is no longer what it was when it was checked."""

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import chain

import numpy as np

from rudac.runtime.interop import torch_tensors
from rudac.runtime.operands import Operand


class Watch:
    """Each call asks it, and there may be hundreds of arguments. So its loops are those of C functions."""

    def __init__(self) -> None:
        self._containers: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._contents: list[object] = []
        self._checks: list[Callable[[], bool]] = []
        self._pinned: list[weakref.ref[np.ndarray]] = []

    def add_container(self, container: Collection[object]) -> None:
        """A list, or the values of a dict, has to go on holding the same objects."""
        self._containers.append(container)
        self._lengths.append(len(container))
        self._contents += container

    def add_result(self, compute: Callable[[], object]) -> None:
        """A function has to go on giving an equal result."""
        expected = compute()
        self._checks.append(lambda: compute() == expected)

    def add_identity(self, find: Callable[[], object]) -> None:
        """A function has to go on giving the same object."""
        expected = find()
        self._checks.append(lambda: find() is expected)

    def add_operands(self, operands: Sequence[object]) -> None:
        tensors = []
        for given in operands:
            if not isinstance(given, Operand):
                if hasattr(given, "tolist") and not isinstance(given, np.generic):
                    # A scalar that is given as an array follows its contents.
                    self.add_result(partial(_number_text, given))
            elif torch_tensors.is_tensor(given.owner):
                tensors.append(given)
            else:
                self._pin(given.owner)
        if tensors:
            self._checks.append(torch_tensors.Snapshot(tensors).is_current)

    def _pin(self, array: object) -> None:
        """NumPy does not resize an array that has a weak reference, even with `refcheck=False`."""
        while isinstance(array, np.ndarray):
            self._pinned.append(weakref.ref(array))
            array = array.base

    def is_unchanged(self) -> bool:
        containers = self._containers
        if containers and not (
            list(map(len, containers)) == self._lengths
            and all(map(operator.is_, chain.from_iterable(containers), self._contents))
        ):
            return False
        for check in self._checks:
            if not check():
                return False
        return True


def _number_text(array: object) -> str:
    """As text, NaN equals itself, and 0.0 differs from -0.0."""
    return repr(array.tolist())  # type: ignore[attr-defined]
