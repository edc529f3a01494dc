"""What NVIDIA's assembler makes of the tensor-core kernels. It needs `ptxas` and `nvdisasm`, and no GPU."""

import re
import subprocess
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import rudac as rd
from examples.matmul import matmul
from rudac.lower import iree
from rudac.runtime import description


def _heads(size: int) -> list[rd.Spec]:
    return [rd.Spec(("b", "s", "h", size), rd.bf16)] * 3


_MATRICES = [rd.Spec(tuple(sizes), rd.bf16) for sizes in ("mk", "kn", "mn")]
_GATES = [rd.Spec(("b", "s", "h"), rd.f32)] * 2
#: For each case, the kernel that matters, and what compiles it.
CASES = {
    **{
        f"attention, size {size}{', causal' * causal}": (
            "attend",
            partial(rd.compile, rd.ops.attention, *_heads(size), causal=causal),
        )
        for size in (64, 128)
        for causal in (False, True)
    },
    "matmul, tiles of 128 by 128 by 32": ("matmul", partial(rd.compile, matmul, *_MATRICES, 128, 128, 32)),
    "chunked delta rule, size 128": ("scan", partial(rd.compile, rd.ops.chunk_gated_delta_rule, *_heads(128), *_GATES)),
}


class Assembled(NamedTuple):
    ptx: str
    cubin: Path
    registers: int
    spilled_bytes: int
    shared_bytes: int


def assemble(case: str, architecture: str, folder: Path) -> Assembled:
    kernel, build = CASES[case]
    with mock.patch.object(iree, "_FLAGS", (*iree._FLAGS, f"--iree-hal-dump-executable-binaries-to={folder}")):
        artifact = build(target=f"cuda:{architecture}")
    (path,), cubin = folder.glob("*.ptx"), folder / "kernel.cubin"
    entry, ptx = re.search(rf"(?s)\.entry (kernel\d+_{kernel})\(.*?\n}}\n", path.read_text()).group(1, 0)
    command = ["ptxas", "-v", f"-arch={architecture}", "--entry", entry, path, "-o", cubin]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers, spilled = (int(re.search(rf"(\d+) {what}", report)[1]) for what in ("registers", "bytes spill stores"))
    demands = description.read(artifact._data, case)["targets"][0]["demands"]
    return Assembled(ptx, cubin, registers, spilled, demands["shared_bytes"])


def main_loop(cubin: Path) -> Counter[str]:
    """The instructions of the loop with the most products, its paths for edges included."""
    text = subprocess.run(["nvdisasm", "-c", cubin], capture_output=True, text=True, check=True).stdout
    labels = {found[1]: found.start() for found in re.finditer(r"(?m)^(\.L_x_\d+):", text)}
    loops = (text[labels[jump[1]] : jump.end()] for jump in re.finditer(r"BRA .*\((\.L_x_\d+)\)", text))
    counts = (Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\w+)", loop)) for loop in loops)
    return max(counts, key=lambda count: (count["HMMA"], -count.total()))


if __name__ == "__main__":
    print("| kernel | target | registers | spilled bytes | shared KiB | main loop | of it `HMMA` | `LDSM` |")
    print("|---" * 8 + "|")
    for case, architecture in ((case, name) for case in CASES for name in ("sm_80", "sm_90")):
        with tempfile.TemporaryDirectory() as folder:
            found = assemble(case, architecture, Path(folder))
            loop = main_loop(found.cubin)
        figures = (
            found.registers,
            found.spilled_bytes,
            found.shared_bytes >> 10,
            loop.total(),
            loop["HMMA"],
            loop["LDSM"],
        )
        print(f"| {case} | {architecture} | {' | '.join(map(str, figures))} |", flush=True)
