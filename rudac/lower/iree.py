"""Calling IREE's compiler. It runs in a process of its own, so that a crash there is an exception here."""

import importlib.util
import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, Popen

from rudac.errors import CompileError
from rudac.lower import spirv_upgrade
from rudac.lower.metal_source import with_safe_math

#: IREE adds these to the code for a CPU, and the linker drops them again, since rudac has maths of its own.
_UNUSED_LIBRARY_FUNCTIONS = (
    *("exp", "expf", "specialcase", "log", "powf", "fmodf", "frexpf", "ldexpf", "scalbnf", "round", "roundf"),
    *("__gnu_h2f_ieee", "__gnu_f2h_ieee"),
)

_FLAGS = (
    # It is still verified once, as it is parsed.
    "--verify=false",
    "--iree-llvmcpu-debug-symbols=false",
    "--iree-metal-compile-to-metallib=false",
    "--iree-vm-emit-polyglot-zip=false",
    # Optimising them would take a tenth of a small kernel's time.
    *(f"--force-attribute={name}:{flag}" for name in _UNUSED_LIBRARY_FUNCTIONS for flag in ("noinline", "optnone")),
)

#: The module has no tensors, so the phases before this one would only take time.
_FIRST_PHASE = "stream"
#: After this phase, kernels are in their targets' own dialects.
_TRANSLATED = "executable-targets"

#: The files with each kind of target's assembly, among those that the compiler can dump.
_ASSEMBLY_FILES = ("*.s", "*.ptx", "*.spirv.mlir", "*.rocmasm", "*.metal")

#: A CPU's kernels compile side by side unless they are linked, but each then needs a run of the linker. That pays
#: from about so many characters of MLIR for each launch.
_LARGE_KERNEL = 100_000


def flags_for(drivers: Sequence[str], kernel_size: int = 0) -> tuple[str, ...]:
    """The flags for a module with these targets, and `kernel_size` characters of MLIR for each launch."""
    keeps_kernels_apart = (
        # Linking leaves each executable with one target, and IREE loads a module only if all have the device's.
        len(drivers) > 1
        # The linker refuses SPIR-V that preserves infinities.
        or "vulkan" in drivers
        or ("cpu" in drivers and kernel_size > _LARGE_KERNEL)
    )
    return ("--iree-hal-link-executables=false",) if keeps_kernels_apart else ()


def _tool() -> str:
    # Importing the package would load the whole compiler into this process.
    package = importlib.util.find_spec("iree.compiler")
    folders = package.submodule_search_locations if package else None
    for folder in folders or ():
        if tool := shutil.which("iree-compile", path=Path(folder, "_mlir_libs")):
            return tool
    raise CompileError("IREE's compiler is not installed", "install iree-base-compiler, or rd.load a saved artifact")


def _failure(status: int, report: str) -> CompileError:
    signals = {-number: number.name for number in signal.Signals}
    cause = signals.get(status, f"status {status}")
    remedy = (
        "it may have run out of memory; unroll less, or use smaller tiles"
        if cause == "SIGKILL"
        else 'this is a bug in rudac or in IREE, so please report it; device="interpret" needs no compiler'
    )
    problem = f"IREE's compiler failed with {cause}"
    return CompileError(f"{problem}:\n{report}" if report else problem, remedy)


def compile_module(mlir: str, *flags: str) -> bytes:
    """The contents of a `.vmfb`."""
    phase = _FIRST_PHASE
    if spirv_upgrade.is_needed(mlir):
        # IREE cannot read back its own syntax for `vm.trace`.
        first_half = f"--compile-from={phase}", f"--compile-to={_TRANSLATED}", "--mlir-print-op-generic"
        translated = _run(spirv_upgrade.with_features(mlir), *flags, *first_half)
        mlir, phase = spirv_upgrade.upgrade(translated.decode()), _TRANSLATED
    data = _run(mlir, f"--compile-from={phase}", *flags)
    return with_safe_math(data) if b"metal-msl-fb" in data else data


def _run(mlir: str, *flags: str) -> bytes:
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
        dumps = [f"--iree-hal-dump-executable-{kind}-to={folder}" for kind in ("intermediates", "binaries")]
        compile_module(mlir, *flags, *dumps)
        paths = [path for pattern in _ASSEMBLY_FILES for path in sorted(Path(folder).glob(pattern))]
        return "".join(path.read_text() for path in paths)
