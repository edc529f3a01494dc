"""Gives a build of torch for the CPU tensors on the stand-in's first card, since torch's CUDA kernels cannot run there.

Such a tensor says `is_cuda`, and its `data_ptr` is an address on the card. Its memory comes from a cache for each
stream, as in torch. An op of torch's on it first waits for the current stream, and for no other.
"""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tools.cuda_stand_in import control

_BLOCK_BYTES = 512
_host_address = torch.Tensor.data_ptr
_empty_on_host = torch.empty


class _Thread(threading.local):
    stream = 0
    #: Whose cache the thread's memory comes from: that of its stream, or of a graph.
    pool: object = 0


_thread = _Thread()
#: The address on the card of each block, by its address on the host.
_blocks: dict[int, int] = {}
_free_blocks: defaultdict[tuple[object, int], list[int]] = defaultdict(list)


def _new_block(size: int) -> int:
    """torch too leaves the strict mode of capture to allocate."""
    control.use_card()
    mode = ctypes.byref(ctypes.c_int(2))
    control.call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        return control.create("cuMemAlloc_v2", size)
    finally:
        control.call("cuThreadExchangeStreamCaptureMode", mode)


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    size = -(-span * dtype.itemsize // _BLOCK_BYTES) * _BLOCK_BYTES
    free = _free_blocks[_thread.pool, size]
    address = free.pop() if free else _new_block(size)
    memory = control.bytes_at(address, size)
    _blocks[ctypes.addressof(memory)] = address
    weakref.finalize(memory, free.append, address)
    with torch._C._DisableTorchDispatch():
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        return _empty_on_host(0, dtype=dtype).set_(storage, 0, shape, strides)


def _is_cuda(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() in _blocks


def _data_ptr(tensor: torch.Tensor) -> int:
    start = tensor.untyped_storage().data_ptr()
    return _host_address(tensor) - start + _blocks.get(start, start)


def _wait() -> None:
    control.use_card()
    control.call("cuStreamSynchronize", _thread.stream)


def _to_card(tensor: torch.Tensor) -> torch.Tensor:
    if _is_cuda(tensor):
        return tensor
    _wait()
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        like = torch.empty_like(tensor)
        return _empty(like.shape, like.stride(), like.dtype).copy_(tensor)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    _wait()
    with torch._C._DisableTorchDispatch():
        return tensor.detach().clone()


def _empty_anywhere(*shape: object, device: object = None, **options: object) -> torch.Tensor:
    if not isinstance(device, int):
        return _empty_on_host(*shape, device=device, **options)
    like = _empty_on_host(*shape, device="meta", **options)
    return _empty(like.shape, like.stride(), like.dtype)


class _OnCard(TorchDispatchMode):
    def __torch_dispatch__(
        self,
        op: torch._ops.OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if op.namespace == "rudac":
            # The mode has to see the ops that this one uses.
            with self:
                return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if op.is_view or not any(map(_is_cuda, tensors)):
            return op(*args, **kwargs)
        if "empty" in op.name():
            like = op(*args, **kwargs)
            return _empty(like.shape, like.stride(), like.dtype)
        _wait()
        results = op(*args, **kwargs)
        return results if op._schema.is_mutable else tree_map_only(torch.Tensor, _to_card, results)


class Stream:
    def __init__(self, handle: int | None = None) -> None:
        self.cuda_stream = control.new_stream() if handle is None else handle

    def synchronize(self) -> None:
        control.call("cuStreamSynchronize", self.cuda_stream)

    def wait_stream(self, other: "Stream") -> None:
        control.order(other.cuda_stream, self.cuda_stream)


@contextmanager
def _using(stream: Stream, pool: object = None) -> Iterator[None]:
    before = _thread.stream, _thread.pool
    _thread.stream, _thread.pool = stream.cuda_stream, pool or stream.cuda_stream
    try:
        yield
    finally:
        _thread.stream, _thread.pool = before


class CUDAGraph:
    captured: control.Graph
    stream: Stream

    def replay(self) -> None:
        current = Stream(_thread.stream)
        self.stream.wait_stream(current)
        self.captured.replay()
        current.wait_stream(self.stream)


@contextmanager
def _capture(graph: CUDAGraph) -> Iterator[None]:
    graph.stream = Stream()
    _synchronize()
    with _using(graph.stream, pool=graph), control.Graph(graph.stream.cuda_stream) as graph.captured:
        yield


def _synchronize() -> None:
    control.use_card()
    control.call("cuCtxSynchronize")


@contextmanager
def installed() -> Iterator[None]:
    """Inside it, `tensor.cuda()` and the streams and graphs of `torch.cuda` work."""
    of_tensors = {
        "is_cuda": property(_is_cuda),
        "is_cpu": property(lambda tensor: not _is_cuda(tensor)),
        "get_device": lambda tensor: 0 if _is_cuda(tensor) else -1,
        "data_ptr": _data_ptr,
        "cuda": _to_card,
        "cpu": _to_host,
    }
    of_cuda: dict[str, Callable[..., object]] = {
        "Stream": Stream,
        "stream": _using,
        "current_stream": lambda device=None: Stream(_thread.stream),
        "synchronize": _synchronize,
        "is_current_stream_capturing": lambda: isinstance(_thread.pool, CUDAGraph),
        "CUDAGraph": CUDAGraph,
        "graph": _capture,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.Tensor, **of_tensors))
        stack.enter_context(mock.patch.multiple(torch.cuda, **of_cuda))
        stack.enter_context(mock.patch.object(torch, "empty", _empty_anywhere))
        stack.enter_context(_OnCard())
        yield
