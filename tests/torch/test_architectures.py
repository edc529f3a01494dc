"""Every architecture that transformers can build small gives the same results with rudac as without."""

import contextlib
import copy
import os
from functools import partial

import pytest

import rudac as rd

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.utils._pytree import tree_leaves  # noqa: E402

from rudac.torch import accelerate, register_transformers  # noqa: E402
from rudac.torch._transformers import attention  # noqa: E402
from tests.support import small_models, torch_references  # noqa: E402

always_fused = torch_references.always_fused
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("always_fused")]
MODEL_TYPES = sorted(transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES)


def forward(model, part, batch):
    return model.get_submodule(part)(**batch)


def generate(model, batch):
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**batch, **options).logits


@torch.no_grad()
def results(call, model):
    torch.manual_seed(0)
    return [x for x in tree_leaves(call(model)) if isinstance(x, torch.Tensor) and x.is_floating_point()]


def attempt(call, model):
    """The inputs are guesses, so a model without rudac may refuse them, or give NaN."""
    try:
        found = results(call, model)
    except Exception:
        return []
    return [] if any(x.isnan().any() for x in found) else found


def working_calls(model):
    """Calls of the model, and of each model in it with another config, such as a vision tower."""
    calls, seen = {}, set()
    for name, part in model.named_modules():
        if not isinstance(part, transformers.PreTrainedModel) or id(part.config) in seen:
            continue
        batch = next(
            (x for x in small_models.inputs(part) if attempt(partial(forward, part=name, batch=x), model)), None
        )
        if batch is None:
            continue
        seen |= {id(part.config), id(part.config.get_text_config())} if "input_ids" in batch else {id(part.config)}
        batches = {"whole": batch} | {side: small_models.padded(batch, side) for side in ("left", "right")}
        if list(batch) == ["input_ids"]:
            batches["packed"] = small_models.packed(batch)
        calls |= {f"{name} {label}": partial(forward, part=name, batch=x) for label, x in batches.items()}
        if part is model and model.can_generate():
            calls |= {f"generate {label}": partial(generate, batch=batches[label]) for label in ("whole", "left")}
    return {label: call for label, call in calls.items() if attempt(call, model)}


def small_model(model_type):
    """An eager model, and the calls that it takes. There may be none."""
    found, reason = None, None
    try:
        kind = small_models.model_class(model_type)
        for config in small_models.configs(model_type):
            try:
                model = small_models.build(kind, small_models.require_small(kind, config()), "eager")
            except Exception as error:
                reason = reason or error
                continue
            if calls := working_calls(model):
                return model, calls
            found = found or (model, {})
    except Exception as error:
        reason = error
    return found or pytest.skip(f"it cannot be built small: {reason!r:.150}")


@contextlib.contextmanager
def watching(model, reported):
    """Each reported module that runs must call rudac's attention, and no other may."""
    running, wrong, attend = [], set(), attention.attend

    def counted(*args, **options):
        if running:
            running[-1] += 1
        else:
            wrong.add("a module that was not reported")
        return attend(*args, **options)

    with contextlib.ExitStack() as stack:
        stack.enter_context(pytest.MonkeyPatch.context()).setattr(attention, "attend", counted)
        for name in reported:
            module = model.get_submodule(name)
            stack.enter_context(module.register_forward_pre_hook(lambda *_: running.append(0)))
            stack.enter_context(
                module.register_forward_hook(lambda *_, at=name: None if running.pop() else wrong.add(at))
            )
        yield
    assert not wrong


def assert_alike(ours, theirs, calls):
    for label, call in calls.items():
        if not (wanted := attempt(call, theirs)):
            continue
        for found, expected in zip(results(call, ours), wanted, strict=True):
            scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
            message = partial("{}: {}".format, label)
            torch.testing.assert_close(found, expected, rtol=0, atol=2e-4 * scale, msg=message)


def keeps_packed_sequences_apart(model, call):
    """Without rudac, many models ignore the offsets."""
    batch = call.keywords["batch"]
    other = batch | {"input_ids": torch.cat([batch["input_ids"][:, :4] + 1, batch["input_ids"][:, 4:]], 1)}
    first, second = (results(partial(call, batch=x), model)[0][:, 4:] for x in (batch, other))
    return first.numel() > 0 and first.shape == second.shape and torch.allclose(first, second, atol=1e-5)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_architecture(model_type, record_property, monkeypatch):
    # Compiling each architecture's fused layers would take hours.
    torch_references.run_bound_calls_on(monkeypatch, os.environ.get("RUDAC_TEST_DEVICE", "interpret"))
    register_transformers()
    eager, calls = small_model(model_type)
    kind, config = type(eager), eager.config
    calls = {k: call for k, call in calls.items() if "packed" not in k or keeps_packed_sequences_apart(eager, call)}
    default = small_models.build(kind, config, None)
    record_property("calls", list(calls))

    switched = {}
    for theirs in eager, default:
        ours = copy.deepcopy(theirs)
        reported = switched[theirs] = accelerate(ours).get("attention", [])
        record_property("reported", len(reported))
        with watching(ours, reported):
            assert_alike(ours, theirs, calls)
    # The hooks that watch attention have kept the layers round it from being fused.
    assert_alike(ours, default, calls)

    if any(switched.values()):
        # A part that cannot be switched from its default attention is switched from "eager".
        theirs = eager if set(switched[eager]) - set(switched[default]) else default
        assert_alike(small_models.build(kind, config, "rudac"), theirs, calls)
    else:
        with pytest.raises(rd.ArgumentError, match="cannot replace"):
            small_models.build(kind, config, "rudac")()
