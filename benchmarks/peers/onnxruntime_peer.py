"""ONNX Runtime's fused operators, each in a graph of its own whose inputs and outputs are bound beforehand."""

import os
from collections.abc import Iterator, Sequence

import torch
from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from benchmarks.peers.cases import Attention, DeltaRule, Peer
from rudac.runtime.drivers.workers import thread_count

# The library reads this as it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

onnxruntime.disable_telemetry_events()

_CONTRIB = "com.microsoft"
_TYPES = {torch.float32: TensorProto.FLOAT, torch.bfloat16: TensorProto.BFLOAT16, torch.int32: TensorProto.INT32}
#: Its threads stay awake between calls in a row, and are asleep well before the next contender's turn.
_SPIN_MICROSECONDS = 2000


class _Session:
    """A call runs the nodes. An output that is the same tensor as an input shares its buffer."""

    def __init__(self, nodes: Sequence[NodeProto], inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        def declared(tensors: dict[str, Tensor]) -> list:
            return [helper.make_tensor_value_info(name, _TYPES[x.dtype], x.shape) for name, x in tensors.items()]

        graph = helper.make_graph(nodes, "peer", declared(inputs), declared(outputs))
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid(_CONTRIB, 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=11)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._binding = self._session.io_binding()
        # The binding holds only addresses.
        self._inputs = {name: x.contiguous() for name, x in inputs.items()}
        self._outputs = outputs
        for bind, tensors in (self._binding.bind_input, self._inputs), (self._binding.bind_output, self._outputs):
            for name, x in tensors.items():
                bind(name, "cpu", 0, _TYPES[x.dtype], tuple(x.shape), x.data_ptr())

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)


def _packed(x: Tensor) -> Tensor:
    """From [batch, head, token, feature] to [batch, token, head * feature]."""
    return x.transpose(1, 2).flatten(2)


def _unpacked(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _standard_attention(case: Attention) -> Peer:
    inputs, out = {"q": case.q, "k": case.k, "v": case.v}, torch.empty(case.q.shape)
    if case.mask is not None:
        inputs["bias"] = case.bias()
    node = helper.make_node("Attention", list(inputs), ["out"], is_causal=int(case.causal))
    return Peer("ONNX Runtime's Attention", _Session([node], inputs, {"out": out}), lambda _: [out])


def _multi_head_attention(case: Attention) -> Peer:
    form = case.unshared()
    inputs, names = {"q": _packed(form.q), "k": form.k, "v": form.v}, ["q", "k", "v"]
    if form.mask is not None:
        inputs["bias"] = form.bias()[None, None]
        names += ["", "", "bias"]
    heads, out = form.q.shape[1], torch.empty(inputs["q"].shape)
    node = helper.make_node(
        "MultiHeadAttention", names, ["out"], domain=_CONTRIB, num_heads=heads, unidirectional=int(form.causal)
    )
    session = _Session([node], inputs, {"out": out})
    return Peer("ONNX Runtime's MultiHeadAttention", session, lambda _: [_unpacked(out, heads).reshape(case.q.shape)])


def _group_query_attention(case: Attention) -> Peer:
    """The operator also writes the queries' own keys and values to the end of its cache."""
    (_, heads, queries, _), (_, key_heads, keys, _) = case.q.shape, case.k.shape
    k_cache, v_cache = (x.clone(memory_format=torch.contiguous_format) for x in (case.k, case.v))
    inputs = {
        "q": _packed(case.q),
        "k": _packed(case.k[:, :, -queries:]),
        "v": _packed(case.v[:, :, -queries:]),
        "past_k": k_cache,
        "past_v": v_cache,
        "last_key": torch.tensor([keys - 1], dtype=torch.int32),
        "keys": torch.tensor(keys, dtype=torch.int32),
    }
    names = list(inputs)
    attributes = {"num_heads": heads, "kv_num_heads": key_heads, "causal": int(case.causal or queries == 1)}
    if case.window is not None:
        attributes |= {"causal": 1, "local_window_size": case.window}
    elif case.mask is not None:
        inputs["bias"] = case.bias()[None, None]
        names += ["", "", "", "bias"]
    out = torch.empty(inputs["q"].shape)
    outputs = {"out": out, "present_k": k_cache, "present_v": v_cache}
    node = helper.make_node("GroupQueryAttention", names, list(outputs), domain=_CONTRIB, **attributes)
    session = _Session([node], inputs, outputs)
    return Peer("ONNX Runtime's GroupQueryAttention", session, lambda _: [_unpacked(out, heads)])


def attention(case: Attention) -> Iterator[Peer]:
    """None of the operators takes bf16 on a CPU."""
    if case.q.dtype == torch.float32:
        yield _standard_attention(case)
        yield _multi_head_attention(case)
        yield _group_query_attention(case)


def _linear_attention(case: DeltaRule) -> Peer:
    """The operator does not normalise, so the graph does that first."""
    nodes = [helper.make_node("Constant", [], ["packed_shape"], value_ints=[0, 0, -1])]
    for name in "q", "k":
        nodes.append(helper.make_node("LpNormalization", [name], [f"unit_{name}"], axis=-1, p=2))
        nodes.append(helper.make_node("Reshape", [f"unit_{name}", "packed_shape"], [f"packed_{name}"]))
    names = ["packed_q", "packed_k", "v", "state", "g", "beta"]
    heads = {"q_num_heads": case.q.shape[2], "kv_num_heads": case.v.shape[2]}
    nodes.append(helper.make_node("LinearAttention", names, ["out", "final"], domain=_CONTRIB, **heads))
    state, out = case.state.clone(), torch.empty(case.v.shape)
    final = state if case.in_place else torch.empty_like(state)
    inputs = {"q": case.q, "k": case.k, "v": case.v.flatten(2), "state": state, "beta": case.beta}
    inputs["g"] = case.g.flatten(2)
    session = _Session(nodes, inputs, {"out": out.flatten(2), "final": final})
    return Peer("ONNX Runtime's LinearAttention", session, lambda _: [out, final])


def _gated_delta_net(case: DeltaRule) -> Peer:
    """Its state has the value features first."""
    names = ["q", "k", "v", "", "g", "beta", "state"]
    node = helper.make_node("GatedDeltaNet", names, ["out", "final"], domain=_CONTRIB, qk_l2_norm=1)
    state, out = case.state.mT.contiguous(), torch.empty_like(case.v)
    final = state if case.in_place else torch.empty_like(state)
    inputs = {"q": case.q, "k": case.k, "v": case.v, "g": case.g, "beta": case.beta.float(), "state": state}
    session = _Session([node], inputs, {"out": out, "final": final})
    return Peer("ONNX Runtime's GatedDeltaNet", session, lambda _: [out, final.mT])


def delta_rule(case: DeltaRule) -> Iterator[Peer]:
    if case.g.ndim == 3:
        yield _gated_delta_net(case)
    if case.q.dtype == torch.float32:
        yield _linear_attention(case)
