"""OpenVINO's `ScaledDotProductAttention` and `GatedDeltaNet`, in models that share the caller's inputs and outputs."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from xml.etree.ElementTree import Element, SubElement, tostring

import torch
from torch import Tensor

from benchmarks.peers.cases import Attention, DeltaRule, Peer
from rudac.runtime.drivers.workers import thread_count

# Importing the model converter sends telemetry. `openvino` does without it if that import fails, as this makes it.
sys.modules["openvino.tools.ovc"] = None
import openvino  # noqa: E402
from openvino import opset13  # noqa: E402

_TYPES = {torch.float32: openvino.Type.f32, torch.bfloat16: openvino.Type.bf16}


@cache
def _core() -> openvino.Core:
    core = openvino.Core()
    # This loads the CPU plugin, which registers its own operations.
    core.get_versions("CPU")
    return core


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


def _attention(case: Attention, transposed_keys: bool) -> Peer:
    form = case.unshared()
    inputs = [form.q, form.k.mT if transposed_keys else form.k, form.v]
    if form.mask is not None:
        inputs.append(form.bias()[None, None])
    parameters = [opset13.parameter(list(x.shape), _TYPES[x.dtype]) for x in inputs]
    q, k, *others = parameters
    if transposed_keys:
        k = opset13.transpose(k, [0, 1, 3, 2])
    # Left to scale the scores, it makes a scaled copy of all the keys.
    scale, one = (opset13.constant(value, _TYPES[form.q.dtype]) for value in (form.q.shape[3] ** -0.5, 1.0))
    node = opset13.scaled_dot_product_attention(opset13.multiply(q, scale), k, *others, scale=one, causal=form.causal)
    model = openvino.Model(node, parameters)
    name = "OpenVINO with transposed keys" if transposed_keys else "OpenVINO"
    out = torch.empty(form.q.shape, dtype=form.q.dtype)
    return Peer(name, _Request(model, inputs, [out]), lambda _: [out.reshape(case.q.shape)])


def attention(case: Attention) -> Iterator[Peer]:
    """Keys that are stored transposed may save its kernel from packing them, since the two transposes cancel."""
    yield _attention(case, transposed_keys=False)
    yield _attention(case, transposed_keys=True)


def _model_of_one_layer(
    kind: str, attributes: dict[str, str], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> openvino.Model:
    """An operation that is in no opset can only be read from OpenVINO's XML, as an extension. All tensors are f32."""
    net = Element("net", name="peer", version="11")
    layers, edges = SubElement(net, "layers"), SubElement(net, "edges")

    def add_layer(
        kind: str, version: str, data: dict[str, str], reads: Sequence[Tensor], writes: Sequence[Tensor]
    ) -> str:
        number = str(len(layers))
        layer = SubElement(layers, "layer", id=number, name=f"layer{number}", type=kind, version=version)
        SubElement(layer, "data", data)
        for side, tensors, first_port in ("input", reads, 0), ("output", writes, len(reads)):
            ports = SubElement(layer, side)
            for at, x in enumerate(tensors, first_port):
                port = SubElement(ports, "port", id=str(at), precision="FP32")
                for size in x.shape:
                    SubElement(port, "dim").text = str(size)
        return number

    def connect(source: str, source_port: int, target: str, target_port: int) -> None:
        ends = {"from-layer": source, "from-port": str(source_port), "to-layer": target, "to-port": str(target_port)}
        SubElement(edges, "edge", ends)

    operation = add_layer(kind, "extension", attributes, inputs, outputs)
    for port, x in enumerate(inputs):
        data = {"shape": ",".join(map(str, x.shape)), "element_type": "f32"}
        connect(add_layer("Parameter", "opset1", data, [], [x]), 0, operation, port)
    for port, x in enumerate(outputs, len(inputs)):
        connect(operation, port, add_layer("Result", "opset1", {}, [x], []), 0)
    return _core().read_model(tostring(net))


def delta_rule(case: DeltaRule) -> Iterator[Peer]:
    """`GatedDeltaNet` is what OpenVINO fuses the loop of an exported Qwen3.5 into."""
    if case.q.dtype != torch.float32 or case.g.ndim == 4:
        return
    state, out = case.state.clone(), torch.empty(case.v.shape)
    final = state if case.in_place else torch.empty_like(state)
    inputs, outputs = [case.q, case.k, case.v, state, case.g, case.beta], [out, final]
    attributes = {"fuse_qk_l2norm": "true", "q_l2_norm_eps": "1e-6", "k_l2_norm_eps": "1e-6"}
    model = _model_of_one_layer("GatedDeltaNet", attributes, inputs, outputs)
    yield Peer("OpenVINO", _Request(model, inputs, outputs), lambda _: outputs)
