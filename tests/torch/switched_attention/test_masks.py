"""The masks of a switched model mean what transformers' own do, and hold no elements."""

import itertools
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from transformers import masking_utils  # noqa: E402

from rudac.torch._transformers.attention import attention_forward  # noqa: E402
from rudac.torch._transformers.convention import Convention, Implementation  # noqa: E402
from rudac.torch._transformers.masks import LazyMask, attention_mask  # noqa: E402
from tests.support import torch_references as plain  # noqa: E402
from tests.torch.switched_attention.language_models import pair  # noqa: E402

interpreted = plain.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")
slow = pytest.mark.slow

CONFIGS = {
    "sdpa": SimpleNamespace(_attn_implementation=Implementation(Convention())),
    "eager": SimpleNamespace(_attn_implementation=Implementation(Convention(eager=print))),
}
PATTERNS = {
    "causal": {"mask_function": masking_utils.causal_mask_function},
    "window": {"mask_function": masking_utils.sliding_window_causal_mask_function(3), "local_size": 3},
    "both ways": {"mask_function": masking_utils.bidirectional_mask_function},
    "window both ways": {"mask_function": masking_utils.sliding_window_bidirectional_mask_function(1), "local_size": 1},
}
PADDINGS = {
    "none": None,
    "full": [[1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1]],
    "left": [[1, 1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1]],
    "right": [[1, 1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 0]],
    "both": [[0, 1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 0, 0, 0]],
    "holes": [[1, 1, 1, 0, 0, 1, 1], [0, 1, 0, 1, 1, 1, 1]],
}
#: The queries and their offset, and the keys and theirs.
SIZES = {
    "prefill": (7, 0, 7, 0),
    "decoding": (1, 6, 7, 0),
    "chunk": (3, 4, 7, 0),
    "static prefill": (7, 0, 9, 0),
    "static decoding": (1, torch.tensor(6), 9, 0),
    "static chunk": (3, torch.tensor(4), 9, 0),
    "sliding cache": (2, 5, 4, 3),
}


def arguments(pattern, padding, sizes):
    is_causal = "both" not in pattern
    found = dict(zip(("q_length", "q_offset", "kv_length", "kv_offset"), SIZES[sizes], strict=True))
    found |= {"allow_is_causal_skip": is_causal, "allow_is_bidirectional_skip": not is_causal, "batch_size": 2}
    found["attention_mask"] = PADDINGS[padding] and torch.tensor(PADDINGS[padding]).bool()
    return found | PATTERNS[pattern]


def both_masks(convention, given):
    theirs = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[convention](**given)
    return attention_mask(config=CONFIGS[convention], **given), theirs


@pytest.mark.parametrize("convention", CONFIGS)
def test_a_mask_has_the_elements_of_transformers_own(convention):
    for case in itertools.product(PATTERNS, PADDINGS, SIZES):
        ours, theirs = both_masks(convention, arguments(*case))
        assert (ours is None) == (theirs is None), case
        if ours is not None:
            holes = ours.visibility.mask
            assert holes is None or (case[1] == "holes" and holes.shape[2] == 1), case
            assert ours.dtype == theirs.dtype and torch.equal(ours, theirs), case


def assert_attends_alike(convention, case, with_gradients=False):
    ours, theirs = both_masks(convention, arguments(*case))
    module = SimpleNamespace(config=CONFIGS[convention], is_causal="both" not in case[0], training=False)
    queries, _, keys, _ = SIZES[case[2]]

    def attend(q, k, v):
        return attention_forward(module, *(x.transpose(1, 2) for x in (q, k, v)), ours)[0]

    def reference(q, k, v):
        k, v = (x.repeat_interleave(2, 2).transpose(1, 2) for x in (k, v))
        scores = q.transpose(1, 2) @ k.mT * plain.SIZE**-0.5
        if convention == "sdpa":
            weights = scores.where(theirs, -1e30).softmax(3) * theirs
        else:
            weights = (scores + theirs).softmax(3)
        return (weights @ v).transpose(1, 2)

    if ours is not None:
        inputs = plain.qkv(2, queries, keys)
        if with_gradients:
            plain.assert_matches(attend, reference, inputs)
        else:
            with torch.no_grad():
                torch.testing.assert_close(attend(*inputs), reference(*inputs), msg=str(case))
        assert ours.elements is None


@pytest.mark.parametrize(
    ("convention", "case"),
    [
        ("eager", ("causal", "left", "prefill")),
        ("eager", ("causal", "left", "decoding")),
        ("sdpa", ("causal", "left", "prefill")),
        ("sdpa", ("causal", "left", "chunk")),
        ("sdpa", ("both ways", "right", "prefill")),
        ("sdpa", ("window", "holes", "static chunk")),
    ],
    ids=str,
)
def test_attention_follows_the_description(convention, case):
    assert_attends_alike(convention, case)


@slow
@pytest.mark.parametrize("pattern", PATTERNS)
def test_attention_follows_every_description(pattern, monkeypatch):
    plain.run_ops_on(monkeypatch, "interpret")
    for convention, padding, sizes in itertools.product(CONFIGS, PADDINGS, SIZES):
        assert_attends_alike(convention, (pattern, padding, sizes))


@slow
def test_queries_that_see_no_key_have_the_gradients_of_eager(monkeypatch):
    """With left padding, the last of them predicts the first token."""
    plain.run_ops_on(monkeypatch, "interpret")
    assert_attends_alike("eager", ("causal", "left", "prefill"), with_gradients=True)


@pytest.mark.parametrize("convention", CONFIGS)
def test_packed_positions_become_documents(convention):
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2], [4, 5, 0, 1, 2, 3, 4]])
    masks = [
        masking_utils.create_sliding_window_causal_mask(model.config, torch.zeros(2, 7, 1), None, None, positions)
        for model in pair("mistral", convention, sliding_window=3)
    ]
    assert masks[0].visibility.documents is not None and masks[0].visibility.mask is None
    assert torch.equal(*masks)


@pytest.mark.parametrize("convention", CONFIGS)
def test_a_pattern_of_the_models_own_is_kept(convention):
    function = masking_utils.and_masks(lambda b, h, i, j: (i + j) % 2 == 0, masking_utils.causal_mask_function)
    assert torch.equal(*both_masks(convention, arguments("causal", "left", "prefill") | {"mask_function": function}))


def test_a_mask_does_not_follow_later_changes_to_its_arguments():
    given = arguments("causal", "holes", "static chunk") | {"q_offset": torch.tensor(4)}
    ours, theirs = both_masks("sdpa", given)
    given["q_offset"].add_(1)
    given["attention_mask"].fill_(True)
    assert torch.equal(ours, theirs)


@torch.inference_mode()
def test_a_mask_that_the_model_has_changed_is_followed():
    mask, _ = both_masks("sdpa", arguments("both ways", "right", "prefill"))
    assert mask.to("cpu").contiguous() is mask and mask.elements is None
    mask[..., 1:] = False
    q, k, v = (x.transpose(1, 2) for x in plain.qkv(2, 7, 7))
    out, _ = attention_forward(SimpleNamespace(config=CONFIGS["sdpa"]), q, k, v, mask)
    torch.testing.assert_close(out, v[:, :, 0].repeat_interleave(2, 1)[:, None].expand(out.shape))


@pytest.mark.parametrize("convention", CONFIGS)
def test_generation_makes_no_mask(convention, monkeypatch):
    monkeypatch.setattr(LazyMask, "compute", lambda _: pytest.fail("a mask was materialised"))
    padding = torch.tensor(PADDINGS["left"])
    inputs = {"input_ids": torch.arange(1, 15).view(2, 7) * padding, "attention_mask": padding}
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (model.generate(**inputs, **options).logits for model in pair("llama", convention))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("convention", CONFIGS)
def test_generation_with_a_static_cache_and_a_compiled_model(convention):
    """Here the masks are made outside the graph, and decoding must not compile again for each of them."""
    ours, theirs = pair("llama", convention)
    graphs = []
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    padding = torch.tensor(PADDINGS["left"])
    inputs = {"input_ids": torch.arange(1, 15).view(2, 7) * padding, "attention_mask": padding}
    options = {"max_new_tokens": 8, "do_sample": False, "cache_implementation": "static"}
    assert torch.equal(*(model.generate(**inputs, **options) for model in (ours, theirs)))
    assert len(graphs) <= 3
