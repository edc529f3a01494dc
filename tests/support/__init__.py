"""What several test files share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
#: The examples that run as scripts with no arguments. The other one downloads a model, and has tests of its own.
SELF_CONTAINED_EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/generate.py"})
