"""The gates on attention's output, and the split of the projection that makes queries and gates together."""

from rudac.ops._gates.sigmoid import sigmoid_gate, sigmoid_gate_backward
from rudac.ops._gates.softplus import softplus_gate, softplus_gate_backward
from rudac.ops._gates.split import split_q_gate, split_q_gate_backward

__all__ = [
    "sigmoid_gate",
    "sigmoid_gate_backward",
    "softplus_gate",
    "softplus_gate_backward",
    "split_q_gate",
    "split_q_gate_backward",
]
