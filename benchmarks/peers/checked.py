"""Every peer that can do a case, each checked against f64 so that it is known to do the same work."""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.peers import ggml_peer, onnxruntime_peer, openvino_peer, torch_peer
from benchmarks.peers.cases import Attention, DeltaRule, Peer

LIBRARIES = torch_peer, onnxruntime_peer, openvino_peer, ggml_peer
#: The largest error, as a share of the largest value. A contender that computes f32 in 16 bits exceeds it.
_TOLERANCES = {torch.float32: 5e-5, torch.bfloat16: 3e-2}


class Contenders(NamedTuple):
    """The peers' calls by name, and the largest error against f64 of each peer and of "rudac"."""

    peers: dict[str, Callable[[], object]]
    errors: dict[str, float]


def _checked(case: Attention | DeltaRule, our_results: Sequence[Tensor], peers: Iterable[Peer]) -> Contenders:
    exact = case.exact()

    def largest_error(name: str, results: Sequence[Tensor]) -> float:
        errors = []
        for found, wanted in zip(case.sample(results), exact, strict=True):
            error = (found - wanted).abs().max().item()
            assert error <= _TOLERANCES[case.q.dtype] * wanted.abs().max(), f"{name} differs from f64 by {error}"
            errors.append(error)
        return max(errors)

    contenders = Contenders({}, {"rudac": largest_error("rudac", our_results)})
    for peer in peers:
        contenders.errors[peer.name] = largest_error(peer.name, peer.results(peer.call()))
        contenders.peers[peer.name] = peer.call
    return contenders


def attention_peers(case: Attention, our_out: Tensor) -> Contenders:
    return _checked(case, [our_out], (peer for library in LIBRARIES for peer in library.attention(case)))


def delta_rule_peers(
    case: DeltaRule, our_results: Sequence[Tensor], libraries: Sequence[ModuleType] = LIBRARIES
) -> Contenders:
    return _checked(case, our_results, (peer for library in libraries for peer in library.delta_rule(case)))
