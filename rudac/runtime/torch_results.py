"""Results on the CPU that torch allocates, so that they are tensors like any other and need no copy."""

import ctypes
import mmap
import sys
from functools import cache
from typing import Any

from rudac.ir.dtypes import DType
from rudac.runtime.operands import memory

#: From this size on NumPy asks for huge pages. torch does not, and fresh memory would fault at every small one.
_LARGE = 4 << 20


def wanted(values: list[Any]) -> bool:
    """Whether the first tensor among an `Executor`'s values is torch's, and `torch.empty` would give real memory."""
    for value in values:
        if type(value) is tuple:
            if not value[0].in_torch:
                return False
            state = sys.modules["torch"]._C
            return not (state._len_torch_dispatch_stack() or state._are_functorch_transforms_active())
    return False


@cache
def _options(dtype: DType) -> dict[str, Any]:
    torch = sys.modules["torch"]
    return {"dtype": getattr(torch, dtype.numpy_name), "device": torch.device("cpu")}


@cache
def _madvise() -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
        ("madvise", ctypes.CDLL(None))
    )


def allocate(dtype: DType, shape: tuple[int, ...], length: int) -> tuple[Any, memoryview]:
    """A tensor of so many bytes, which start on a cache line, and those bytes. IREE takes no empty buffer."""
    try:
        tensor = sys.modules["torch"].empty(size=shape, **_options(dtype))
    except RuntimeError as error:
        raise MemoryError(f"torch cannot allocate {length} bytes") from error
    address = tensor.data_ptr()
    if length >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -address % mmap.PAGESIZE
        _madvise()(address + skipped, length - skipped, mmap.MADV_HUGEPAGE)
    return tensor, memory(address, length) if length else memoryview(bytearray(8))
