"""Calling IREE's compiler. It runs in a process of its own, so that a crash there is an exception here."""

import importlib.util
import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, Popen

from rudac.errors import CompileError

#: The module has no tensors, so the phases up to "stream" would only take time. It is still verified as it is parsed.
_FLAGS = (
    "--compile-from=stream",
    "--verify=false",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-metal-compile-to-metallib=false",
    "--iree-vm-emit-polyglot-zip=false",
)


#: A CPU's kernels compile side by side unless they are linked, but each then needs a run of the linker. That pays
#: from about so many characters of MLIR for each launch.
_LARGE_KERNEL = 100_000


def flags_for(drivers: Sequence[str], kernel_size: int = 0) -> tuple[str, ...]:
    """Linking leaves each executable with one target, and IREE refuses to load a module unless all have the device's.

    It also refuses SPIR-V that preserves infinities.
    """
    apart = len(drivers) > 1 or "vulkan" in drivers or ("cpu" in drivers and kernel_size > _LARGE_KERNEL)
    return ("--iree-hal-link-executables=false",) if apart else ()


def _tool() -> str:
    # Importing the package would load the whole compiler into this process.
    package = importlib.util.find_spec("iree.compiler")
    for folder in package.submodule_search_locations or () if package else ():
        if tool := shutil.which("iree-compile", path=Path(folder, "_mlir_libs")):
            return tool
    raise CompileError("IREE's compiler is not installed", "install iree-base-compiler, or rd.load a saved artifact")


def _failure(status: int, report: str) -> CompileError:
    cause = next((number.name for number in signal.Signals if number == -status), f"status {status}")
    remedy = (
        "it may have run out of memory; unroll less, or use smaller tiles"
        if cause == "SIGKILL"
        else 'this is a bug in rudac or in IREE, so please report it; device="interpret" needs no compiler'
    )
    return CompileError(f"IREE's compiler failed with {cause}" + f":\n{report}" * bool(report), remedy)


def compile_module(mlir: str, *flags: str) -> bytes:
    try:
        compiler = Popen([_tool(), "-", *_FLAGS, *flags], stdin=PIPE, stdout=PIPE, stderr=PIPE)
    except OSError as error:
        raise CompileError(f"cannot start IREE's compiler: {error}") from None
    with compiler:
        try:
            data, report = compiler.communicate(mlir.encode())
        finally:
            # After Ctrl-C, `subprocess.run` would leave a zombie.
            compiler.kill()
            compiler.wait()
    if compiler.returncode:
        raise _failure(compiler.returncode, report.decode(errors="replace")[:2000].rstrip())
    return data


def assembly(mlir: str, *flags: str) -> str:
    """A CPU's assembly, PTX, AMD's assembly, Metal's source, or SPIR-V in MLIR's notation."""
    with tempfile.TemporaryDirectory() as folder:
        compile_module(
            mlir, *flags, *(f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("intermediates", "binaries"))
        )
        paths = (
            path
            for pattern in ("*.s", "*.ptx", "*.spirv.mlir", "*.rocmasm", "*.metal")
            for path in sorted(Path(folder).glob(pattern))
        )
        return "".join(path.read_text() for path in paths)
