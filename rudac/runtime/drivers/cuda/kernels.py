"""Loading kernels on a card, and launching them."""

import ctypes
import hashlib
import struct
import threading
from itertools import accumulate

from rudac.runtime.drivers.cuda import api
from rudac.runtime.drivers.cuda.executables import Export

#: From CUfunction_attribute.
_MAX_DYNAMIC_SHARED_BYTES = 8

#: The most that one launch of `rudac_write` takes, with a thread for each word.
_WRITE_BYTES = 1024
_WRITE_PTX = f"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry rudac_write(.param .u64 target, .param .u32 size, .param .align 4 .b8 words[{_WRITE_BYTES}]) {{
    .reg .pred %is_past;
    .reg .u32 %at, %size, %word;
    .reg .u64 %offset, %from, %to;
    mov.u32 %at, %tid.x;
    shl.b32 %at, %at, 2;
    ld.param.u32 %size, [size];
    setp.ge.u32 %is_past, %at, %size;
    @%is_past ret;
    cvt.u64.u32 %offset, %at;
    mov.u64 %from, words;
    add.u64 %from, %from, %offset;
    ld.param.u32 %word, [%from];
    ld.param.u64 %to, [target];
    cvta.to.global.u64 %to, %to;
    add.u64 %to, %to, %offset;
    st.global.u32 [%to], %word;
    ret;
}}
"""
WRITE = Export(_WRITE_PTX.encode(), "rudac_write", (_WRITE_BYTES // 4, 1, 1), 0, (8, 4, _WRITE_BYTES))


class Kernel:
    def __init__(self, module: int, export: Export) -> None:
        self._function = api.create("cuModuleGetFunction", module, export.name.encode())
        api.call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, export.shared_bytes)
        self._block_and_shared = *export.block, export.shared_bytes
        # CUDA takes a pointer to each parameter, and has copied them when the launch returns.
        *offsets, size = accumulate(export.parameter_sizes, initial=0)
        self._parameters = ctypes.create_string_buffer(size)
        start = ctypes.addressof(self._parameters)
        self._pointers = (ctypes.c_void_p * len(offsets))(*(start + offset for offset in offsets))
        self._lock = threading.Lock()

    def launch(self, stream: int, parameters: bytes | memoryview, x: int = 1, y: int = 1) -> None:
        with self._lock:
            self._parameters.raw = bytes(parameters)
            api.call("cuLaunchKernel", self._function, x, y, 1, *self._block_and_shared, stream, self._pointers, None)


class Kernels:
    """Those of one card. None is ever unloaded, since a stream or a graph may still have a launch of it."""

    def __init__(self) -> None:
        self._modules: dict[bytes, int] = {}
        self._write = self.load(WRITE)

    def load(self, export: Export) -> Kernel:
        digest = hashlib.sha256(export.ptx).digest()
        if digest not in self._modules:
            self._modules[digest] = api.create("cuModuleLoadDataEx", export.ptx, 0, None, None)
        return Kernel(self._modules[digest], export)

    def write(self, stream: int, address: int, words: memoryview) -> None:
        """Write a few words on the card. They go as a kernel's parameters, which a stream or a graph keeps.

        A copy from the host might wait for the stream, and in a graph it would read that memory again at each replay.
        """
        for start in range(0, len(words), _WRITE_BYTES):
            piece = words[start : start + _WRITE_BYTES]
            self._write.launch(stream, struct.pack("<QI", address + start, len(piece)) + piece)
