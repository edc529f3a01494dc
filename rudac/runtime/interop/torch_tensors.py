"""torch's tensors as arguments and results. If there is one, the caller has imported torch, so this never does."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from operator import attrgetter
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from rudac.errors import ArgumentError, DeviceError
from rudac.ir import dtypes
from rudac.ir.dtypes import BF16, DType
from rudac.runtime import devices
from rudac.runtime.operands import ArrayLibrary, Layout, Operand, unsupported_dtype

#: A `torch.Tensor`. torch is optional, so the type checker does not see it.
Tensor: TypeAlias = Any

#: From this size on NumPy asks for huge pages. torch does not, and fresh memory would fault at every small one.
_HUGE_PAGES_FROM = 4 << 20

_SHAPE_AND_DTYPE = attrgetter("shape", "dtype")
_REQUIRES_GRAD = attrgetter("requires_grad")


def is_tensor(value: object) -> TypeGuard[Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def tensor_type() -> type:
    return sys.modules["torch"].Tensor


def synchronize() -> None:
    """Wait for all that torch has queued on its current GPU, if it has used one."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()


def dtype_of(torch_dtype: object) -> DType | None:
    name = str(torch_dtype).removeprefix("torch.")
    return next((dtype for dtype in dtypes.ALL.values() if dtype.numpy_name == name), None)


@lru_cache(maxsize=4096)
def _layout(torch_dtype: object, shape: tuple[int, ...], strides: tuple[int, ...], gpu: int | None) -> Layout | None:
    if not all(isinstance(size, int) for size in shape):
        raise ArgumentError(
            "torch is tracing this call, and cannot record a launch", "make a custom op with rudac.torch.op(program)"
        )
    dtype = dtype_of(torch_dtype)
    if dtype is None:
        return None
    # ROCm's build of torch calls its GPUs "cuda" too.
    driver = "hip" if sys.modules["torch"].version.hip else "cuda"
    device = None if gpu is None else devices.device(f"{driver}:{gpu}")
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return Layout(dtype, dtype.numpy, tuple(shape), steps, device, _LIBRARY)


def _without_memory(name: str) -> ArgumentError:
    return ArgumentError(
        f"'{name}' has no memory behind it",
        "a meta or fake tensor, a subclass that wraps others, and one whose storage was freed hold no elements",
    )


def _gpu_of(tensor: Tensor, name: str) -> int:
    """The number of the GPU that holds a tensor that is not on the CPU."""
    if tensor.is_cuda:
        return tensor.get_device()
    if tensor.is_meta:
        raise _without_memory(name)
    raise DeviceError(f"'{name}' is on the device '{tensor.device}', which has no back end", "move it with .cpu()")


def operand(tensor: Tensor, name: str) -> Operand:
    gpu = None if tensor.is_cpu else _gpu_of(tensor, name)
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ArgumentError(
            f"'{name}' requires a gradient, and a launch records none",
            "pass x.detach(), or call under torch.no_grad(); for a gradient, use rudac.torch.op(program)",
        )
    forward_ad = sys.modules["torch.autograd.forward_ad"]
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(f"'{name}' has a tangent, and a launch has no forward derivative", "pass x.detach()")

    try:
        shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
    except (RuntimeError, ValueError):
        raise ArgumentError(
            f"'{name}' must be a dense, strided tensor with memory of its own",
            "a sparse, nested or uninitialised tensor is not, nor is one inside torch.vmap or torch.func",
        ) from None
    if not address and (tensor.is_nested or tensor.numel()):
        raise _without_memory(name)
    layout = _layout(tensor.dtype, shape, strides, gpu)
    if layout is None:
        raise unsupported_dtype(name, tensor.dtype)

    if layout.span:
        # A view keeps its offset when its storage is resized, and torch adds that even to a null pointer.
        start = tensor.storage_offset() * layout.dtype.itemsize
        if address == start:
            raise _without_memory(name)
        needed, held = start + layout.span, tensor.untyped_storage().nbytes()
        if needed > held:
            raise ArgumentError(f"'{name}' needs {needed} bytes of its storage, which has shrunk to {held}")
    if tensor.is_neg():
        # torch has only noted the negation, and the memory holds the numbers before it. So the launch reads a copy.
        negated = operand(tensor.resolve_neg(), name)
        negated.is_writable = False
        negated.is_copy = True
        return negated
    return Operand(layout, address, True, tensor)


class Snapshot:
    """The tensors of a bound call. torch can resize one in place, free its storage, or point it at other memory."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._torch = sys.modules["torch"]
        self._forward_ad = sys.modules["torch.autograd.forward_ad"]
        self._has_copies = any(given.is_copy for given in operands)
        self._tensors: list[Tensor] = [given.owner for given in operands]
        # This keeps each storage alive, so no other can come to have its address.
        self._storages = list(dict.fromkeys(tensor.untyped_storage() for tensor in self._tensors))
        self._state = self._read()

    def _read(self) -> list[object]:
        tensor, tensors = self._torch.Tensor, self._tensors
        return [
            *map(tensor.data_ptr, tensors),
            *map(_SHAPE_AND_DTYPE, tensors),
            *map(tensor.stride, tensors),
            *map(self._torch.UntypedStorage.nbytes, self._storages),
        ]

    def is_current(self) -> bool:
        """Whether `operand` would take each of them, and give the same as before."""
        if self._has_copies or self._forward_ad._current_level >= 0:
            return False
        if self._torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, self._tensors)):
            return False
        try:
            return self._read() == self._state
        except RuntimeError:
            return False


@cache
def _host_options(dtype: DType) -> dict[str, object]:
    torch = sys.modules["torch"]
    return {"dtype": getattr(torch, dtype.numpy_name), "device": torch.device("cpu")}


@cache
def _madvise() -> Callable[[int, int, int], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return prototype(("madvise", ctypes.CDLL(None)))


class _Torch(ArrayLibrary):
    pools_temporaries = True

    def can_allocate(self) -> bool:
        """Under a dispatch mode or a function transform, `torch.empty` may give a tensor with no memory."""
        state = sys.modules["torch"]._C
        return not (state._len_torch_dispatch_stack() or state._are_functorch_transforms_active())

    def allocate_on_host(self, dtype: DType, shape: tuple[int, ...], size: int) -> tuple[Tensor, int]:
        try:
            tensor = sys.modules["torch"].empty(size=shape, **_host_options(dtype))
        except RuntimeError as error:
            raise MemoryError(f"torch cannot allocate {size} bytes") from error
        address = tensor.data_ptr()
        if size >= _HUGE_PAGES_FROM and hasattr(mmap, "MADV_HUGEPAGE"):
            to_next_page = -address % mmap.PAGESIZE
            _madvise()(address + to_next_page, size - to_next_page, mmap.MADV_HUGEPAGE)
        return tensor, address

    def allocate_on_gpu(self, dtype: DType, shape: tuple[int, ...], gpu: int) -> tuple[Tensor, int]:
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype.numpy_name), device=gpu)
        return tensor, tensor.data_ptr()

    def from_numpy(self, array: np.ndarray) -> Tensor:
        """It is copied, because torch cannot resize or free memory that NumPy owns."""
        torch = sys.modules["torch"]
        if array.dtype.type.__name__ == BF16.numpy_name:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
        return torch.from_numpy(array).clone()

    def clone(self, original: Operand) -> Operand:
        tensor: Tensor = original.owner
        return operand(tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor), "a copy")

    def dense_copy(self, original: Operand, unit_axis: int | None) -> Operand:
        tensor: Tensor = original.owner
        if unit_axis is None:
            return operand(tensor.contiguous(), "a copy")
        return operand(tensor.swapaxes(unit_axis, -1).contiguous().swapaxes(unit_axis, -1), "a copy")

    def copy_back(self, copy: Operand, original: Operand) -> None:
        tensor: Tensor = original.owner
        tensor[...] = copy.owner

    def note_writes(self, written: Sequence[Operand]) -> None:
        # Autograd notices that a saved tensor was changed only through this counter. A clone on the host is NumPy's.
        torch = sys.modules["torch"]
        for given in written:
            if isinstance(given.owner, torch.Tensor):
                torch.autograd.graph.increment_version(given.owner)

    def synchronize(self, gpu: int) -> None:
        sys.modules["torch"].cuda.current_stream(gpu).synchronize()

    def stream(self, gpu: int) -> int:
        return sys.modules["torch"].cuda.current_stream(gpu).cuda_stream

    def order_before(self, array: object, stream: int) -> None:
        raise NotImplementedError


_LIBRARY = _Torch()
