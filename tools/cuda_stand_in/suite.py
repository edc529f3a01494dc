"""Runs the tests that use CUDA on the stand-in. Other arguments go to pytest.

With no --card, it runs those that CI has time for, dealt among three cards. With one, it runs them all on that card.
"""

import argparse
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from tools.cuda_stand_in.building import environment

_ROOT = Path(__file__).parents[2]
_CARDS = ("sm_75", "sm_89", "sm_90")
#: These need no parameter to use CUDA.
_ALWAYS_ON_CUDA = ("tests/runtime/cuda/", "tests/tools/test_cuda_stand_in.py")

_OPS = "tests/ops/test_ops_on_gpus.py"
#: The tests that are not dealt by a hash of their names. On sm_90, attention runs on torch's tensors.
_CARDS_FOR = {
    "tests/tools/test_cuda_stand_in.py": _CARDS,
    "tests/runtime/cuda/": ("sm_90",),
    f"{_OPS}::test_attention[": ("sm_75", "sm_89"),
    f"{_OPS}::test_delta_rule[": ("sm_89",),
    f"{_OPS}::test_attention_": (),
    f"{_OPS}::test_device_arrays_": (),
}
#: These take too long to be dealt, or to be collected. Each op still runs, forward and backward.
_LEFT_OUT = (
    "tests/benchmarks",
    "tests/cli",
    "tests/examples",
    "tests/fuzz",
    "tests/lower/gpu/test_narrow_operands.py",
    "tests/ops/attention",
    "tests/ops/test_convolution.py",
    "tests/ops/test_delta_family.py",
    "tests/ops/test_gated_delta.py",
    "tests/ops/test_gates.py",
    "tests/runtime/test_torch_*",
    "tests/torch",
)


def _uses_cuda(item: pytest.Item) -> bool:
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return item.nodeid.startswith(_ALWAYS_ON_CUDA) or any(
        isinstance(value, str) and value == "cuda" for value in values
    )


def _is_dealt_to(card: str, test: str) -> bool:
    for prefix, cards in _CARDS_FOR.items():
        if test.startswith(prefix):
            return card in cards
    # The cases of one test tend to share kernels too.
    function, _, _ = test.partition("[")
    return _CARDS[zlib.crc32(function.encode()) % len(_CARDS)] == card


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--dealt-to", choices=_CARDS, help="run only this card's share")


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    card = config.getoption("--dealt-to")
    others = [prefix for prefix, cards in _CARDS_FOR.items() if card not in cards]
    return True if card and any(map(collection_path.match, [*_LEFT_OUT, *others])) else None


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    card = config.getoption("--dealt-to")
    items[:] = [item for item in items if _uses_cuda(item) and (card is None or _is_dealt_to(card, item.nodeid))]


def _run(card: str, *arguments: str) -> int:
    print(f"CUDA's stand-in, as {card}", flush=True)
    variables = environment([card]) | {"RUDAC_TEST_GPUS": "cuda", "RUDAC_TEST_REQUIRE": "cuda"}
    command = [sys.executable, "-m", "pytest", "-p", "tools.cuda_stand_in.suite", *arguments]
    return subprocess.run(command, cwd=_ROOT, env=variables).returncode


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.cuda_stand_in.suite", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("--card", help="such as sm_89")
    options, arguments = parser.parse_known_args()
    if options.card:
        return _run(options.card, "-m", "not slow", *arguments)
    statuses = [_run(card, f"--dealt-to={card}", *arguments) for card in _CARDS]
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
