"""The custom ops' schemas stay as they are, and the Python signatures follow those of `rudac.ops`."""

import dataclasses
import inspect

import pytest

import rudac as rd
from rudac.ops._attention.options import Options

torch = pytest.importorskip("torch")

from rudac.torch import ops, ring_attention  # noqa: E402

#: Saved programs rely on these. A new parameter needs a default, and goes at the end of its schema.
SCHEMAS = (
    """
attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? bias=None, Tensor? q_documents=None,
    Tensor? k_documents=None, Tensor? q_positions=None, Tensor? k_positions=None, str layout="bshd",
    float? scale=None, bool causal=False, str? align=None, SymInt? window_left=None, SymInt? window_right=None,
    float? softcap=None, float dropout=0., Tensor? seed=None, SymInt offset=0, int? score_mod=None,
    Tensor? alibi_slopes=None, Tensor? score_mod_digest=None, Tensor? sinks=None, Tensor? k_lengths=None,
    Tensor? k_starts=None, Tensor? block_table=None, Tensor? cu_seqlens=None) -> (Tensor, Tensor)
attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? mask=None,
    Tensor? bias=None, Tensor? q_documents=None, Tensor? k_documents=None, Tensor? q_positions=None,
    Tensor? k_positions=None, str layout="bshd", float? scale=None, bool causal=False, str? align=None,
    SymInt? window_left=None, SymInt? window_right=None, float? softcap=None, float dropout=0., Tensor? seed=None,
    SymInt offset=0, int? score_mod=None, bool bias_grad=False, Tensor? alibi_slopes=None, bool alibi_grad=False,
    Tensor? score_mod_digest=None, Tensor? sinks=None, Tensor? k_lengths=None, Tensor? k_starts=None,
    Tensor? block_table=None, Tensor? cu_seqlens=None,
    bool sinks_grad=False) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)
append_to_cache(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor k_lengths,
    Tensor? block_table=None, Tensor? cu_seqlens=None, str layout="bshd") -> ()
_score_mod_digest(Tensor q, int score_mod) -> Tensor
_packed_labels(Tensor cu_seqlens, SymInt tokens, SymInt? longest, str name, bool covers=True) -> (Tensor, Tensor)
_sequence_lengths(Tensor cu_seqlens, SymInt? tokens, SymInt? longest, str name) -> Tensor
_append_and_attend(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor cache_seqlens,
    Tensor? cache_leftpad, Tensor? block_table, Tensor? rotary_cos, Tensor? rotary_sin, Tensor? alibi_slopes,
    float? scale, bool causal, SymInt? window_left, SymInt? window_right, float? softcap,
    bool rotary_interleaved) -> (Tensor, Tensor)
gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor? g, Tensor beta, Tensor? initial_state=None,
    Tensor? cu_seqlens=None, str layout="bshd", float? scale=None, bool normalize_qk=False, Tensor? gk=None,
    Tensor? gv=None, bool token_states=False) -> (Tensor, Tensor)
chunk_gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor? g, Tensor beta, Tensor? initial_state=None,
    Tensor? cu_seqlens=None, str layout="bshd", float? scale=None, bool normalize_qk=False,
    int? chunk_size=None) -> (Tensor, Tensor)
gated_delta_rule_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor? g, Tensor beta,
    Tensor? initial_state=None, Tensor? cu_seqlens=None, str layout="bshd", float? scale=None,
    bool normalize_qk=False, int? chunk_size=None, Tensor? grad_state=None) -> (Tensor, Tensor, Tensor, Tensor,
    Tensor, Tensor)
gated_delta_rule_update(Tensor q, Tensor k, Tensor v, Tensor? g, Tensor beta, Tensor(a!) state,
    Tensor? cu_seqlens=None, str layout="bshd", float? scale=None, bool normalize_qk=False) -> Tensor
causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, Tensor? initial_state=None, Tensor? cu_seqlens=None,
    str? activation=None) -> (Tensor, Tensor)
causal_conv1d_backward(Tensor grad, Tensor x, Tensor weight, Tensor? bias=None, Tensor? initial_state=None,
    Tensor? cu_seqlens=None, str? activation=None, Tensor? grad_state=None) -> (Tensor, Tensor, Tensor, Tensor)
causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, Tensor? cu_seqlens=None,
    str? activation=None) -> Tensor
sigmoid_gate(Tensor x, Tensor gate, bool round_bf16=False) -> Tensor
sigmoid_gate_backward(Tensor grad, Tensor x, Tensor gate) -> (Tensor, Tensor)
softplus_gate(Tensor x, Tensor gate) -> Tensor
softplus_gate_backward(Tensor grad, Tensor x, Tensor gate) -> (Tensor, Tensor)
gated_rms_norm(Tensor x, Tensor gate, Tensor weight, float eps=1e-06) -> Tensor
gated_rms_norm_backward(Tensor grad, Tensor x, Tensor gate, Tensor weight,
    float eps=1e-06) -> (Tensor, Tensor, Tensor)
split_q_gate(Tensor packed, SymInt q_dim, SymInt? group_dim=None) -> (Tensor, Tensor)
split_q_gate_backward(Tensor dq, Tensor dgate, SymInt? group_dim=None) -> Tensor
""".replace("\n   ", "")
    .strip()
    .splitlines()
)


@pytest.mark.parametrize("text", SCHEMAS, ids=lambda text: text.partition("(")[0])
def test_a_schema_is_unchanged(text):
    op = getattr(torch.ops.rudac, text.partition("(")[0]).default
    assert str(op._schema) == str(torch._C.parse_schema(f"rudac::{text}"))


def test_every_schema_is_listed():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("rudac::")}
    assert registered == {f"rudac::{text.partition('(')[0]}" for text in SCHEMAS}


def untyped_parameters(function):
    """Without a `seed`, the functions of `rudac.torch` draw one, so there its default is None."""
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, None if p.name == "seed" else p.default) for p in parameters if p.name != "out"]


@pytest.mark.parametrize("name", ops.__all__)
def test_an_op_has_the_parameters_of_its_program(name):
    assert untyped_parameters(getattr(ops, name)) == untyped_parameters(getattr(rd.ops, name))


def test_ring_attention_has_every_option_but_the_tables_that_span_ranks():
    left_out = "mask", "bias", "alibi_slopes"
    names = [field.name for field in dataclasses.fields(Options) if field.name not in left_out]
    stated = [parameter for parameter in untyped_parameters(rd.ops.attention) if parameter[0] in names]
    assert [parameter for parameter in untyped_parameters(ring_attention) if parameter[0] in names] == stated
