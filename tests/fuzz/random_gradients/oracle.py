"""NumPy's interface over torch, so that autograd can follow the source of a program. Nothing of rudac's takes part.

An array is a flat torch tensor and a NumPy array of positions in it. So NumPy decides what is a view, and a write
replaces the flat tensor, which leaves what autograd has saved unchanged.
"""

import operator
from types import SimpleNamespace

import numpy as np
import torch


class Array:
    def __init__(self, memory, positions, is_scalar=False):
        self.memory, self.positions, self.is_scalar = memory, positions, is_scalar

    __array_ufunc__ = None
    shape = property(lambda self: self.positions.shape)
    ndim = property(lambda self: self.positions.ndim)
    T = property(lambda self: self._viewed(self.positions.T))
    mT = property(lambda self: self.swapaxes(-1, -2))

    def __len__(self):
        return len(self.positions)

    @property
    def value(self):
        return self.memory.flat[torch.from_numpy(self.positions.copy())]

    def _viewed(self, positions):
        is_view = isinstance(positions, np.ndarray) and np.may_share_memory(positions, self.positions)
        view = Array(self.memory, np.asarray(positions))
        return view if is_view and not self.is_scalar else new(view.value, np.isscalar(positions) or self.is_scalar)

    def __getitem__(self, key):
        return self._viewed(self.positions[key])

    def __setitem__(self, key, source):
        positions = np.array(self.positions[key])
        source = tensor(source)
        while source.ndim > positions.ndim:
            source = source[0]
        where, values = torch.from_numpy(positions.ravel()), source.broadcast_to(positions.shape).reshape(-1)
        self.memory.flat = self.memory.flat.index_put((where,), values)

    def copy(self):
        return new(self.value, self.is_scalar)


def tensor(x):
    return x.value if isinstance(x, Array) else torch.as_tensor(np.array(x, np.float64))


def new(value, may_be_scalar=True):
    positions = np.arange(value.numel()).reshape(value.shape)
    return Array(SimpleNamespace(flat=value.reshape(-1)), positions, may_be_scalar and not value.ndim)


def _view_method(name):
    return lambda self, *args: self._viewed(getattr(self.positions, name)(*args))


def _in_place(function):
    def method(self, other):
        result = new(function(self.value, tensor(other)))
        if self.is_scalar:
            return result
        self[...] = result
        return self

    return method


def _prod(x, dim, keepdim):
    for axis in dim:
        x = x.prod(axis, keepdim=True)
    return x if keepdim else x.squeeze(dim)


def _reduction(function):
    def method(self, axis=None, keepdims=False):
        axes = tuple(range(self.ndim)) if axis is None else tuple(np.atleast_1d(axis).tolist())
        return new(
            function(self.value, dim=axes, keepdim=keepdims)
            if axes
            else function(self.value[None], dim=(0,), keepdim=False)
        )

    return method


def _lifted(function):
    return lambda *operands: new(function(*map(tensor, operands)))


for _name in ("reshape", "ravel", "flatten", "squeeze", "transpose", "swapaxes"):
    setattr(Array, _name, _view_method(_name))
for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    _function = getattr(operator, _name)
    setattr(Array, f"__{_name}__", _lifted(_function))
    setattr(Array, f"__r{_name}__", _lifted(lambda a, b, function=_function: function(b, a)))
    setattr(Array, f"__i{_name}__", _in_place(_function))
for _name in ("neg", "abs", "gt"):
    setattr(Array, f"__{_name}__", _lifted(getattr(operator, _name)))
for _name, _function in {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "prod": _prod,
    "var": lambda x, **options: torch.var(x, correction=0, **options),
}.items():
    setattr(Array, _name, _reduction(_function))


def bent(a, b):
    once = torch.sin(a * b) + b
    total = torch.where(a > 0.1, torch.sin(once) + b, once)
    return torch.where(b > 0.2, total * a, total)


#: In the place of `rd`.
NAMESPACE = SimpleNamespace(
    **{
        name: _lifted(getattr(torch, name))
        for name in ("sin", "cos", "tanh", "exp", "log", "log1p", "sqrt", "erf", "sigmoid", "maximum", "minimum")
    },
    where=_lifted(torch.where),
    arange=np.arange,
    zeros_like=lambda x: new(torch.zeros_like(x.value), False),
    elementwise=lambda function, *operands: _lifted(function)(*operands),
    softmax=lambda x, axis: new(torch.softmax(x.value, axis)),
    cumsum=lambda x, axis: new(torch.cumsum(x.value, axis)),
    concatenate=lambda parts, axis: new(torch.cat([*map(tensor, parts)], axis)),
    stack=lambda parts, axis: new(torch.stack([*map(tensor, parts)], axis)),
    broadcast_to=lambda x, shape: Array(x.memory, np.broadcast_to(x.positions, shape)),
)
