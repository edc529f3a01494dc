"""What is compared: calls of the ops, the examples and random kernels, each as Python source."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from tests.fuzz.random_kernels import WRITERS
from tests.fuzz.random_kernels.search import drawn
from tests.support import SELF_CONTAINED_EXAMPLES

ROOT = Path(__file__).parents[2]
STORE = ROOT / "build" / "compare_mlir"

#: Every call of an op is compiled for the first of these, and for one of the others in turn.
_TARGETS = ("cpu:x86-64-v3", "cuda:sm_80", "vulkan:plane32", "cpu:x86-64-v4", "cuda:sm_90", "cpu:aarch64")
_KERNEL_TARGETS = (*_TARGETS, "hip:gfx942", "vulkan:plane8", "metal", "cuda:sm_75", "vulkan:plane64")

_OP_CALLS = {
    "attention causal": "attention, q, k, k, causal=True, align='bottom_right', return_lse=True",
    "attention bf16": "attention, *[bf16(q)] * 3, layout='bhsd', scale=rd.f64",
    "attention window": "attention, q, q, q, window=(100, 3), softcap=5.0, alibi_slopes=spec('h')",
    "attention masks": "attention, q, k, k, mask=spec('n m', bool), bias=spec('h n m'), dropout=0.25, seed=3",
    "attention documents": "attention, q, q, q, causal=True, q_documents=ids, k_documents=ids, score_mod=bent",
    "attention positions": "attention, q, q, q, causal=True, q_positions=ids, k_positions=ids",
    "attention pages": "attention, q, k, k, block_table=ids, k_lengths=spec('b', rd.i32), sinks=spec('h')",
    "attention append": "append_to_cache, k, k, k, k, spec('b', rd.i32), block_table=ids",
    "attention backward": "attention_backward, q, q, k, k, q, lse, causal=True, align='top_left'",
    "attention backward bf16": "attention_backward, *[bf16(q)] * 5, lse, q_documents=ids, k_documents=ids",
    "attention backward options": (
        "attention_backward, *[q] * 5, lse, bias=spec('h n n'), bias_grad=True, alibi_slopes=spec('h'),"
        " alibi_grad=True, window=(9, None), softcap=5.0, dropout=0.25, score_mod=bent, mask=spec('n n', bool)"
    ),
    "attention start": "attention_start, q, k",
    "attention step": "attention_step, partial, q, k, k, k_start=int, k_total=int, causal=True, align='top_left'",
    "attention finish": "attention_finish, partial, dtype=rd.bf16",
    "attention backward step": "attention_backward_step, q, k, k, q, q, k, k, q, lse, k_start=int, k_total=int",
    "delta chunked": "chunk_gated_delta_rule, q, q, q, gate, gate",
    "delta chunked bf16": (
        "chunk_gated_delta_rule, *[bf16(q)] * 3, gate, gate, initial_state=state, normalize_qk=True, cu_seqlens=cuts"
    ),
    "delta recurrent": "gated_delta_rule, q, q, q, gate, gate, normalize_qk=True, cu_seqlens=cuts",
    "delta recurrent decays": "gated_delta_rule, q, q, q, gate, q, gk=q, gv=q, initial_state=state",
    "delta chunked channels": "chunk_gated_delta_rule, q, q, q, q, gate, normalize_qk=True",
    "delta backward channels": "gated_delta_rule_backward, q, q, q, q, q, gate",
    "delta update": "gated_delta_rule_update, q, q, q, gate, gate, state",
    "delta backward": "gated_delta_rule_backward, q, q, q, q, gate, gate",
    "delta backward bf16": (
        "gated_delta_rule_backward, *[bf16(q)] * 4, gate, gate, grad_state=state, initial_state=state,"
        " normalize_qk=True, cu_seqlens=cuts, chunk_size=32"
    ),
    "convolution": "causal_conv1d, x, taps, spec('c'), activation='silu', initial_state=past, cu_seqlens=cuts",
    "convolution update": "causal_conv1d_update, x, past, taps",
    "convolution backward": "causal_conv1d_backward, x, x, taps, spec('c'), activation='silu', grad_state=past",
    "norm": "gated_rms_norm, q, q, spec('64')",
    "norm backward": "gated_rms_norm_backward, *[bf16(q)] * 3, spec('64')",
    "gate sigmoid": "sigmoid_gate, x, x, out=x, round_bf16=True",
    "gate sigmoid backward": "sigmoid_gate_backward, x, x, x",
    "gate softplus": "softplus_gate, q, gate",
    "gate softplus backward": "softplus_gate_backward, q, q, gate",
    "gate split": "split_q_gate, spec('n 256'), 128, 32",
    "gate split backward": "split_q_gate_backward, spec('n 128'), spec('n 128'), 32",
}
_OP_ARGUMENTS = """
import rudac as rd

def spec(sizes, dtype=rd.f32):
    return rd.Spec([int(size) if size.isdigit() else size for size in sizes.split()], dtype)

def bf16(tensor):
    return rd.Spec(tensor.shape, rd.bf16)

@rd.func
def bent(score, b, h, i, j):
    return rd.tanh(score) * 2 if i > j else score * score

q, k, lse, gate = spec("b n h 64"), spec("b m g 64"), spec("b h n"), spec("b n h")
ids, cuts = spec("b n", rd.i32), spec("cuts", rd.i32)
partial, state = spec("b h n 66"), spec("s h 64 64")
x, taps, past = spec("b n c"), spec("c 4"), spec("s 3 c")
"""


class Case(NamedTuple):
    kind: Literal["op", "example", "kernel"]
    name: str
    source: str
    target: str

    @property
    def filename(self) -> str:
        return hashlib.sha256(repr((self.source, self.target)).encode()).hexdigest()[:32]


def _op_cases() -> Iterator[Case]:
    others = _TARGETS[1:]
    for index, (name, call) in enumerate(_OP_CALLS.items()):
        targets = {_TARGETS[0], others[index % len(others)]}
        if "bf16" in name:
            targets.add("cuda:sm_80")
        for target in sorted(targets):
            source = f"{_OP_ARGUMENTS}\nrd.compile(rd.ops.{call}, target={target!r})\n"
            yield Case("op", f"op {name} {target}", source, target)


def _example_cases() -> Iterator[Case]:
    for path in SELF_CONTAINED_EXAMPLES:
        yield Case("example", f"example {path.stem}", path.read_text(), "cpu")


def _random_kernel(kind: str, seed: int) -> str:
    """Drawing takes longer than lowering, so each kernel is kept."""
    path = STORE / "kernels" / f"{kind}_{seed}.txt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(drawn(kind, seed))
    return path.read_text()


def all_cases(pattern: str, kernels: int) -> list[Case]:
    """The cases whose names match the regular expression."""
    cases = [case for case in (*_op_cases(), *_example_cases()) if re.search(pattern, case.name)]
    for seed in range(kernels):
        kind, target = list(WRITERS)[seed % len(WRITERS)], _KERNEL_TARGETS[seed % len(_KERNEL_TARGETS)]
        name = f"kernel {kind} {seed} {target}"
        if re.search(pattern, name):
            cases.append(Case("kernel", name, _random_kernel(kind, seed), target))
    return cases
