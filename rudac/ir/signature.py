"""How a program is called: the contract between the front end, the lowering and the launcher."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from rudac.ir.core import INDEX, Type, buffer_type
from rudac.ir.dtypes import F64, DType, by_name

#: A module's main entry takes dense buffer views. It has two more, which take what `Parameter.types` lists.
#: The one with this suffix returns the sizes of all results in a row.
SIZES_SUFFIX = "$sizes"
#: The one with this suffix also takes a buffer for each result, and runs the program.
STRIDED_SUFFIX = "$strided"
#: This function of a module takes an i64. While that is not 0, the module times each launch.
SET_PROFILING = "__set_profiling"

#: A module imports two others, and does without them under IREE's own tools. Just before it fails at a site, it
#: appends to this one the site's number, the number of a site whose values it has, and `MAX_SHOWN_VALUES` values. The
#: two differ if kernels have faulted at several sites.
FAILURE_MODULE = "rudac_failure"
#: To this one it appends three numbers for each launch that it times: those of the kernel's name and of the site with
#: the user's line, and the nanoseconds. Either of the first two may be `UNNUMBERED`.
LAUNCHES_MODULE = "rudac_launches"
#: The functions that both have.
APPEND, CLOCK = "append", "clock"
UNNUMBERED = -1
#: A module with temporaries keeps their memory for its next call. Its entry with this suffix takes a number of bytes,
#: frees that memory if there is more of it, and returns how much is left.
TRIM_SUFFIX = "$trim"
#: The most that is kept, by one module and by all the modules on a device.
MAX_KEPT_BYTES = 256 << 20

#: Code for CUDA has three entries with which rudac's runtime launches the kernels itself. A buffer is an address there.
#: This one returns two strings of bytes that end in a zero: the kernels' names on a line each, and the constants.
SETUP_SUFFIX = "$setup"
#: This one is like that for sizes. After those, it returns the bytes of workspace that the call needs.
PREPARE_SUFFIX = "$prepare"
#: This one follows it, and is like the strided one. It also takes the addresses of the workspace and of the constants.
#: It runs nothing, but returns a list of commands.
COMMANDS_SUFFIX = "$commands"


class Command(IntEnum):
    """A command is a string of bytes. It opens with one of these, which like the numbers after it is an i64."""

    #: The kernel's line among the names, two numbers for profiles as above, the grid's X and Y, and the parameters.
    LAUNCH = 0
    #: An address, and the number of bytes there to set to zero.
    CLEAR = 1
    #: An address. Then words to write there.
    WRITE = 2
    #: The address of the call's fault record, and what its first word holds if no kernel has faulted. The record has
    #: the numbers that go to `FAILURE_MODULE`, with the two sites as words.
    REPORT = 3


#: The most memory that one cube's tiles may take. The runtime sets this much aside for each worker.
MAX_SCRATCH_BYTES = 8 << 20

#: An object as `json` reads and writes it.
JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Parameter:
    """A run-time argument: a scalar (`shape` is None) or a tensor.

    In `shape`, an integer is a fixed size, a string names a size, and None is any size. `unit_axis` is an axis
    whose stride the code takes to be 1. A `flat` tensor is read in C order, as one axis.
    """

    name: str
    dtype: DType
    shape: tuple[int | str | None, ...] | None = None
    unit_axis: int | None = None
    mutable: bool = False
    flat: bool = False

    @property
    def types(self) -> list[Type]:
        """The IR parameters that carry it: one wide scalar, or buffer, offset, sizes and strides."""
        if self.shape is None:
            return [Type(F64) if self.dtype.is_float else INDEX]
        sizes_and_strides = [INDEX] * (2 * len(self.shape))
        return [buffer_type(self.dtype), INDEX, *sizes_and_strides]


def default_cube(units: int, axes: int) -> tuple[int, int, int]:
    """The shape of the cubes that `elements=` launches over so many axes. They are long in X, where planes lie."""
    if axes < 2:
        return units, 1, 1
    width = min(units, max(32, units // 16))
    depth = 2 if axes > 2 and units >= 4 * width else 1
    return width, units // width // depth, depth


class Part(NamedTuple):
    """An argument of `rd.compile`, or something inside one. Its name is a path, such as "layers[3].wq"."""

    #: What is "fixed" has been baked into the code.
    kind: Literal["parameter", "fixed", "tuple", "struct"]
    name: str
    #: A fixed value as text, if it has one that is the same in every process.
    text: str | None = None
    parts: tuple["Part", ...] = ()

    @classmethod
    def from_json(cls, data: list[Any]) -> "Part":
        kind, name, text, parts = data
        return cls(kind, name, text, tuple(map(cls.from_json, parts)))


@dataclass(frozen=True)
class Signature:
    """`results` has each returned tensor's dtype and rank. A kernel's last three parameters are its cube counts."""

    name: str
    parameters: tuple[Parameter, ...]
    results: tuple[tuple[DType, int], ...] = ()
    returns_tuple: bool = False
    is_kernel: bool = False
    #: The units in each cube of a unit kernel.
    units: int | None = None
    #: The tuples and structs that an artifact's parameters come from, beside its other run-time arguments.
    structure: tuple[Part, ...] = ()
    #: The positions of the parameters that the results' sizes depend on. None stands for all of them.
    sizing: tuple[int, ...] | None = None
    #: The names of the tensors that the entry for IREE's own tools does not take, but reads from a parameter archive.
    archived: tuple[str, ...] = ()
    #: How those `units` lie along the three axes.
    cube: tuple[int, ...] = ()

    def to_json(self) -> JsonObject:
        return {
            **vars(self),
            "parameters": [{**vars(parameter), "dtype": parameter.dtype.name} for parameter in self.parameters],
            "results": [[dtype.name, rank] for dtype, rank in self.results],
        }

    @classmethod
    def from_json(cls, data: JsonObject) -> "Signature":
        parameters = []
        for fields in data["parameters"]:
            shape = None if fields["shape"] is None else tuple(fields["shape"])
            parameters.append(Parameter(**{**fields, "dtype": by_name(fields["dtype"]), "shape": shape}))
        results = tuple((by_name(name), rank) for name, rank in data["results"])
        structure = tuple(map(Part.from_json, data.get("structure", ())))
        sizing = None if data.get("sizing") is None else tuple(data["sizing"])
        parsed = {"parameters": tuple(parameters), "results": results, "structure": structure, "sizing": sizing}
        parsed["cube"] = tuple(data.get("cube", ()))
        return cls(**{**data, **parsed, "archived": tuple(data.get("archived", ()))})
