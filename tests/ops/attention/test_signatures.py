"""Each program spells out the options that `Options` states, and passes all of them on."""

import ast
import dataclasses
import inspect

import pytest

from rudac import ops
from rudac.ops._attention.options import Options

FIELDS = dataclasses.fields(Options)
NAMES = [field.name for field in FIELDS]
PROGRAMS = [ops.attention, ops.attention_backward, ops.attention_step, ops.attention_backward_step]

pytestmark = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def test_a_signature_has_each_option_with_its_type_and_default(program):
    stated = [
        inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for field in FIELDS
    ]
    parameters = inspect.signature(program).parameters.values()
    assert [parameter for parameter in parameters if parameter.name in NAMES] == stated


def test_a_program_passes_each_option_on(program):
    tree = ast.parse(inspect.getsource(program))
    (call,) = [node for node in ast.walk(tree) if isinstance(node, ast.Call) and ast.unparse(node.func) == "Options"]
    assert [(keyword.arg, ast.unparse(keyword.value)) for keyword in call.keywords] == [(name, name) for name in NAMES]
