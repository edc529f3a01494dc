"""Building and running a graph with the ggml that llama-cpp-python ships, through ctypes."""

import ctypes
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache
from pathlib import Path

import llama_cpp
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from rudac.runtime.drivers.workers import thread_count

#: The most operations that a graph has room for, and the most inputs.
MAX_NODES = 2048
_TYPES = {
    torch.float32: GGMLQuantizationType.F32,
    torch.float16: GGMLQuantizationType.F16,
    torch.bfloat16: GGMLQuantizationType.BF16,
}


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _ThreadpoolParams(ctypes.Structure):
    _fields_ = (
        ("cpumask", c_bool * 512),
        ("n_threads", c_int),
        ("prio", c_int),
        ("poll", c_uint32),
        ("strict_cpu", c_bool),
        ("paused", c_bool),
    )


#: Each function's result type, and then its argument types.
_SIGNATURES = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "nbytes": (c_size_t, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "threadpool_new": (c_void_p, ctypes.POINTER(_ThreadpoolParams)),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_plan_create": (c_void_p, c_void_p, c_void_p),
    "backend_graph_plan_compute": (c_int, c_void_p, c_void_p),
    "backend_graph_plan_free": (None, c_void_p, c_void_p),
    "mul_mat": (c_void_p, *[c_void_p] * 3),
    "l2_norm": (c_void_p, c_void_p, c_void_p, c_float),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "gated_delta_net": (c_void_p, *[c_void_p] * 7, c_int64),
}


@cache
def _function(name: str) -> Callable[..., int]:
    library = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-cpu.*"))))
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])((f"ggml_{name}", library))


@cache
def _backend() -> int:
    """One pool of threads serves every graph. They poll only briefly, so as not to slow the next contender."""
    backend = _function("backend_cpu_init")()
    pool = _function("threadpool_new")(_ThreadpoolParams(n_threads=thread_count(), poll=1))
    _function("backend_cpu_set_n_threads")(backend, thread_count())
    _function("backend_cpu_set_threadpool")(backend, pool)
    return backend


class Graph:
    """Add inputs and operations, `prepare` it, and then call it. A node is the address of one of ggml's tensors."""

    def __init__(self) -> None:
        self._context = _function("init")(_InitParams(2048 * MAX_NODES, None, True))
        weakref.finalize(self, _function("free"), self._context)
        self._contents: dict[int, Tensor] = {}
        self._compute, self._backend = _function("backend_graph_plan_compute"), _backend()

    def input(self, x: Tensor) -> int:
        return self.encoded_input(x, _TYPES[x.dtype], tuple(x.shape))

    def encoded_input(self, data: Tensor, element: GGMLQuantizationType, shape: tuple[int, ...]) -> int:
        """`shape` has the innermost axis last, which ggml has first."""
        node = self.apply("new_tensor_4d", element, *reversed(shape), *[1] * (4 - len(shape)))
        assert _function("nbytes")(node) == data.nbytes
        self._contents[node] = data.contiguous()
        return node

    def apply(self, operation: str, *arguments: float | None) -> int:
        return _function(operation)(self._context, *arguments)

    def prepare(self, *outputs: int) -> None:
        """Allocate every tensor, copy the inputs in, and plan the work."""
        graph = _function("new_graph")(self._context)
        for node in outputs:
            _function("build_forward_expand")(graph, node)
        buffer = _function("backend_alloc_ctx_tensors")(self._context, self._backend)
        weakref.finalize(self, _function("backend_buffer_free"), buffer)
        for node, data in self._contents.items():
            _function("backend_tensor_set")(node, data.data_ptr(), 0, data.nbytes)
        self._contents.clear()
        self._plan = _function("backend_graph_plan_create")(self._backend, graph)
        weakref.finalize(self, _function("backend_graph_plan_free"), self._backend, self._plan)

    def __call__(self) -> None:
        if status := self._compute(self._backend, self._plan):
            raise RuntimeError(f"ggml failed with status {status}")

    def read(self, node: int) -> Tensor:
        """A flat copy of a result, which is f32."""
        values = torch.empty(_function("nbytes")(node) // 4)
        _function("backend_tensor_get")(node, values.data_ptr(), 0, values.nbytes)
        return values
