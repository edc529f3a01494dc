"""Builds the shim in a folder, and prints the shell commands that put it in lavapipe's place."""

import argparse
import shlex
from pathlib import Path

from tools.vulkan_shim import build

parser = argparse.ArgumentParser(prog="python -m tools.vulkan_shim", description=__doc__)
parser.add_argument("folder", type=Path)
for name, value in build(parser.parse_args().folder.resolve()).items():
    print(f"export {name}={shlex.quote(value)}")
