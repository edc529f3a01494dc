"""OpenVINO's `ScaledDotProductAttention`, as a model of one node that shares its inputs and outputs with the caller."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache

import torch
from torch import Tensor

from benchmarks.peers.cases import Attention, Peer
from rudac.runtime.drivers.workers import thread_count

# Importing the model converter sends telemetry. `openvino` does without it if that import fails, as this makes it.
sys.modules["openvino.tools.ovc"] = None
import openvino  # noqa: E402
from openvino import opset13  # noqa: E402

_TYPES = {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}


@cache
def _core() -> openvino.Core:
    return openvino.Core()


def _shared(x: Tensor) -> openvino.Tensor:
    return openvino.Tensor(x.view(torch.uint8).numpy(), openvino.Shape(list(x.shape)), _TYPES[x.dtype])


class _Request:
    """A call runs the model."""

    def __init__(self, model: openvino.Model, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": thread_count()}
        config |= {"ENABLE_HYPER_THREADING": True, "ENABLE_CPU_PINNING": False}
        if inputs[0].dtype == torch.float32:
            # It would compute in bf16 on a CPU that has it.
            config["INFERENCE_PRECISION_HINT"] = "f32"
        compiled = _core().compile_model(model, "CPU", config)
        assert compiled.get_property("INFERENCE_NUM_THREADS") == thread_count(), "OpenVINO took other threads"
        self._request = compiled.create_infer_request()
        # The request holds only addresses.
        self._inputs, self._outputs = [x.contiguous() for x in inputs], outputs
        for number, x in enumerate(self._inputs):
            self._request.set_input_tensor(number, _shared(x))
        for number, x in enumerate(self._outputs):
            self._request.set_output_tensor(number, _shared(x))

    def __call__(self) -> None:
        self._request.infer(share_inputs=True, share_outputs=True)


def _attention(case: Attention, is_static: bool) -> Peer:
    form = case.unshared()
    inputs, out = [form.q, form.k, form.v], torch.empty(form.q.shape, dtype=form.q.dtype)
    if form.mask is not None:
        inputs.append(form.bias()[None, None])
    shapes = [list(x.shape) if is_static else [-1, x.shape[1], -1, x.shape[3]] for x in inputs]
    parameters = [opset13.parameter(shape, _TYPES[x.dtype]) for shape, x in zip(shapes, inputs, strict=True)]
    model = openvino.Model(opset13.scaled_dot_product_attention(*parameters, causal=form.causal), parameters)
    name = "OpenVINO" if is_static else "OpenVINO with dynamic shapes"
    return Peer(name, _Request(model, inputs, [out]), lambda _: [out.reshape(case.q.shape)])


def attention(case: Attention) -> Iterator[Peer]:
    """It may pick another kernel once it knows the shapes."""
    yield _attention(case, is_static=True)
    yield _attention(case, is_static=False)
