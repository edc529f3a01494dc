"""The functions and classes of Python, NumPy and rudac. Their names stand for them, as the versions are in the key."""

import sys
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)

import numpy as np

from rudac.dsl.state.namespaces import package_of

#: Their classes are bases that add no hidden state to a user's class.
_PLAIN_BASES = ("abc", "dataclasses", "enum", "fractions", "numbers", "typing")
#: The parts of rudac whose objects are values, unlike devices and artifacts.
_OWN_VALUES = ("rudac.dsl.", "rudac.ir.", "rudac.ops.", "rudac.targets.")
_PACKAGES = (*_PLAIN_BASES, "builtins", "collections", "functools", "itertools", "numpy", "rudac", "types")
#: CPython's `Py_TPFLAGS_IMMUTABLETYPE`, which no class statement sets.
_IMMUTABLE_TYPE = 1 << 8
_NUMPY_DISPATCHER = type(np.sum)

_PURE_MODULES = ("math.", "cmath.", "itertools.", "_operator.", "rudac.dsl.", "rudac.ir.")
#: Left out are those that look up a name that is a string, that make a set, or that depend on the process.
_PURE_BUILTINS = """
    abs all any ascii bin bool bytes callable chr complex dict divmod enumerate filter float format hex int isinstance
    issubclass iter len list map max min next object oct ord pow range repr reversed round slice sorted str sum super
    tuple type zip NoneType
"""
_PURE_NUMPY = """
    all allclose any arange argmax argmin argsort around array array_equal asarray ascontiguousarray bartlett blackman
    broadcast_to clip column_stack concatenate convolve count_nonzero cross cumprod cumsum diag diff dot dtype einsum
    expand_dims eye finfo flip full full_like geomspace hamming hanning hstack identity iinfo interp isclose isscalar
    issubdtype kaiser kron linspace logspace max mean median meshgrid min moveaxis ndarray ndim nonzero ones ones_like
    outer pad polyval prod promote_types ravel repeat reshape result_type roll round searchsorted shape sinc size sort
    squeeze stack std sum swapaxes take tile trace transpose tri tril triu unique var vstack where zeros zeros_like
"""
_PURE = {
    *(f"builtins.{name}" for name in _PURE_BUILTINS.split()),
    *(f"numpy.{name}" for name in _PURE_NUMPY.split()),
    *(f"dataclasses.{name}" for name in ("asdict", "astuple", "replace")),
    *("_functools.reduce", "functools.partial", "collections.OrderedDict", "types.SimpleNamespace", "typing.cast"),
    *("numpy.linalg.inv", "numpy.linalg.norm", "numpy.linalg.solve"),
}


def is_own(module_name: object) -> bool:
    return package_of(module_name) == "rudac"


def is_written_in_c(cls: type) -> bool:
    """The instances of such a class may hold more than their attributes."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE) or isinstance(vars(cls).get("__new__"), BuiltinFunctionType)


def is_library_class(cls: type) -> bool:
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    # A class that is made by a call may claim the module of the function that made it.
    module = sys.modules.get(cls.__module__)
    return package_of(cls.__module__) in _PACKAGES and getattr(module, "__dict__", {}).get(cls.__qualname__) is cls


def is_plain_base(cls: type) -> bool:
    """Whether the class gives its instances nothing but attributes, and methods that are either pure or the user's."""
    if not is_library_class(cls):
        return not is_written_in_c(cls)
    return package_of(cls.__module__) in _PLAIN_BASES or cls.__module__.startswith(_OWN_VALUES)


def name_of(value: object) -> str | None:
    """The full name of a library's class or function, or of any function in C that is bound to no object."""
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}" if is_library_class(value) else None
    if isinstance(value, FunctionType):
        module, name = str(value.__globals__.get("__name__")), value.__code__.co_qualname
        if package_of(module) not in _PACKAGES or "<" in name:
            return None
        return f"numpy.{name}" if vars(np).get(name) is value else f"{module}.{name}"
    if isinstance(value, BuiltinFunctionType) and isinstance(value.__self__, ModuleType | None):
        return f"{value.__module__}.{value.__qualname__}"
    if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
        return f"{value.__objclass__.__module__}.{value.__qualname__}"
    if isinstance(value, np.ufunc):
        # `np.frompyfunc` makes one of any function.
        name = value.__name__
        return f"numpy.{name}" if vars(np).get(name) is value else None
    if type(value) is _NUMPY_DISPATCHER:
        return f"{value.__module__}.{vars(value)['__name__']}"
    return None


def is_pure(value: object, name: str) -> bool:
    """Whether what has this name reads only its arguments, and changes nothing else."""
    if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
        return value.__objclass__ in (object, int, float, str, tuple)
    if isinstance(value, type) and (issubclass(value, BaseException | np.generic) or is_plain_base(value)):
        return True
    return isinstance(value, np.ufunc) or name in _PURE or name.startswith(_PURE_MODULES)
