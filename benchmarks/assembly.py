"""What NVIDIA's assembler makes of the tensor-core kernels. It needs `ptxas` and `nvdisasm`, and no GPU."""

import argparse
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import rudac as rd
from benchmarks import results
from benchmarks.publish import ASSEMBLY, publish, record_table
from benchmarks.timing import case_name
from examples.matmul import matmul
from rudac.lower import iree
from rudac.runtime.artifacts import description

ARCHITECTURES = "sm_80", "sm_90"


class Case(NamedTuple):
    """The name of the kernel to look at, and what compiles the op that has it, given a `target`."""

    kernel: str
    compile: Callable[..., rd.Artifact]


class Assembled(NamedTuple):
    ptx: str
    cubin: Path
    registers: int
    spilled_bytes: int
    shared_bytes: int


def _cases() -> dict[str, Case]:
    def qkv(size: int) -> list[rd.Spec]:
        return [rd.Spec(("b", "s", "h", size), rd.bf16)] * 3

    cases = {}
    for size, causal in product((64, 128), (False, True)):
        name = case_name(f"attention, size {size}", causal=causal)
        cases[name] = Case("attend", partial(rd.compile, rd.ops.attention, *qkv(size), causal=causal))
    matrices = [rd.Spec(shape, rd.bf16) for shape in (("m", "k"), ("k", "n"), ("m", "n"))]
    cases["matmul, tiles of 128 by 128 by 32"] = Case("matmul", partial(rd.compile, matmul, *matrices, 128, 128, 32))
    gate = rd.Spec(("b", "s", "h"), rd.f32)
    compile_delta_rule = partial(rd.compile, rd.ops.chunk_gated_delta_rule, *qkv(128), gate, gate)
    cases["chunked delta rule, size 128"] = Case("scan", compile_delta_rule)
    return cases


CASES = _cases()


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True)


def assemble(name: str, architecture: str, folder: Path) -> Assembled:
    case = CASES[name]
    with mock.patch.object(iree, "_FLAGS", (*iree._FLAGS, f"--iree-hal-dump-executable-binaries-to={folder}")):
        artifact = case.compile(target=f"cuda:{architecture}")
    (ptx_file,) = folder.glob("*.ptx")
    entry = re.search(rf"(?s)\.entry (?P<name>kernel\d+_{case.kernel})\(.*?\n}}\n", ptx_file.read_text())
    cubin = folder / "kernel.cubin"
    report = _run("ptxas", "-v", f"-arch={architecture}", "--entry", entry["name"], ptx_file, "-o", cubin).stderr
    registers = int(re.search(r"(\d+) registers", report)[1])
    spilled_bytes = int(re.search(r"(\d+) bytes spill stores", report)[1])
    shared_bytes = description.read(artifact._data, name).targets[0].demands.shared_bytes
    return Assembled(entry[0], cubin, registers, spilled_bytes, shared_bytes)


def main_loop(cubin: Path) -> Counter[str]:
    """The opcodes of the shortest loop that has the most matrix instructions, with its paths for edges."""
    text = _run("nvdisasm", "-c", cubin).stdout
    labels = {found[1]: found.start() for found in re.finditer(r"(?m)^(\.L_x_\d+):", text)}
    loops = [text[labels[jump[1]] : jump.end()] for jump in re.finditer(r"BRA .*\((\.L_x_\d+)\)", text)]
    counts = [Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)", loop)) for loop in loops]
    return max(counts, key=lambda count: (count["HMMA"], -count.total()))


def measure(name: str, architecture: str) -> results.Record:
    with tempfile.TemporaryDirectory() as folder:
        found = assemble(name, architecture, Path(folder))
        loop = main_loop(found.cubin)
    return {
        "kernel": name,
        "target": architecture,
        "registers": found.registers,
        "spilled bytes": found.spilled_bytes,
        "shared KiB": found.shared_bytes // 1024,
        "main loop": loop.total(),
        "of it `HMMA`": loop["HMMA"],
        "`LDSM`": loop["LDSM"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.assembly", description=__doc__)
    parser.add_argument("--save", action="store_true", help="put the rows in results.json, and so in the manual")
    options = parser.parse_args()
    records = [measure(name, architecture) for name, architecture in product(CASES, ARCHITECTURES)]
    print(record_table(records))
    if options.save:
        release = re.search(r"release ([\d.]+)", _run("ptxas", "--version").stdout)[1]
        results.update({ASSEMBLY: results.Run(f"`ptxas` {release}", records)})
        publish()


if __name__ == "__main__":
    main()
