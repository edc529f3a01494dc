"""The commands that compile and run. Each one's docstring is its line in `rudac --help`."""

import inspect
import os
from argparse import Namespace
from collections.abc import Sequence

import rudac as rd
from rudac.cli import arrays, functions, notation
from rudac.errors import ArgumentError
from rudac.runtime.artifacts import files
from rudac.runtime.artifacts.artifact import check_destination


def _refuse_shared_files(outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """Each output needs a file of its own, unless it is thrown away."""
    taken = {files.identity(path): f"the input {path}" for path in inputs}
    for path in outputs:
        file = files.identity(path)
        if file in taken and file != files.identity(os.devnull):
            raise ArgumentError(f"the output {path} is the same file as {taken[file]}", "give it a file of its own")
        taken[file] = f"the output {path}"


def compile_function(options: Namespace) -> None:
    """Compile a program, a kernel or an op to a .vmfb file."""
    if options.output is None and not options.emit:
        raise ArgumentError("there is nowhere to put the result", "give -o FILE, --emit, or both")
    function, source = functions.find(options.function)
    signature = inspect.signature(function)
    given = notation.arguments(options.arguments, list(signature.parameters), notation.described)
    if options.output is not None:
        printed = ["/dev/stdout"] if options.emit else []
        _refuse_shared_files([*printed, options.output], [source, *given.paths])
        check_destination(options.output)
    try:
        # By position, a parameter named "target" or "units" is not taken for the option.
        bound = signature.bind(*given.positional, **given.named)
    except TypeError as error:
        raise ArgumentError(
            f"{options.function}: {error}", f"the parameters are {', '.join(signature.parameters)}"
        ) from None
    bound.apply_defaults()

    units = tuple(options.units) if options.units else None
    artifact = rd.compile(function, *bound.args, target=options.target or "cpu", units=units, **bound.kwargs)
    # Making the assembly can fail, and then no file is written.
    text = getattr(artifact, options.emit) if options.emit else None
    if options.output is not None:
        artifact.save(options.output)
    if text:
        print(text.rstrip("\n"))


def _output_files(words: Sequence[str], labels: list[str]) -> list[tuple[str, list[str]]]:
    """Each file that -o names, with the labels of the outputs that it will hold."""
    paths = [word.removeprefix("@") for word in words]
    if not paths:
        return []
    if labels and len(paths) == 1 and arrays.is_archive(paths[0]):
        return [(paths[0], labels)]
    if len(paths) != len(labels):
        raise ArgumentError(
            f"-o needs one file for each output ({', '.join(labels)}), but has {len(paths)}",
            "put arguments before -o; a single .npz or .safetensors file takes all the outputs",
        )
    return [(path, [label]) for path, label in zip(paths, labels, strict=True)]


def run(options: Namespace) -> None:
    """Run a .vmfb file, and print or save its results and then its Mut arguments."""
    function = rd.load(options.file, options.device)
    signature = function.signature
    names = [parameter.name for parameter in signature.parameters]
    mutable = [parameter.name for parameter in signature.parameters if parameter.mutable]
    labels = [f"result[{at}]" for at in range(len(signature.results))] + mutable
    output_files = _output_files(options.output or [], labels)
    if signature.is_kernel and options.cubes is None and options.elements is None:
        raise ArgumentError(f"'{signature.name}' is a kernel, and needs --cubes or --elements")
    given = notation.arguments(options.arguments, names, lambda text, _: notation.value(text))
    _refuse_shared_files([path for path, _ in output_files], [options.file, *given.paths])
    for path, _ in output_files:
        files.destination(path)  # A place that cannot be written is refused before the work is done.

    returned = function(*given.positional, cubes=options.cubes, elements=options.elements, **given.named)
    if signature.returns_tuple:
        results = list(returned)
    else:
        results = [returned] if signature.results else []
    by_name = dict(zip(names, given.positional, strict=False)) | given.named
    outputs = dict(zip(labels, results + [by_name[name] for name in mutable], strict=True))

    if output_files:
        files.write_files(
            {path: arrays.encode(path, {label: outputs[label] for label in held}) for path, held in output_files}
        )
    else:
        for label, array in outputs.items():
            print(f"{label}: {notation.value_text(array)}")
