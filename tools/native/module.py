"""The module's MLIR: the team's functions, `locate`, which gives their addresses, and `assign`."""

import hashlib

from rudac.lower.backends import executable_target
from rudac.lower.mlir.code import Code
from rudac.lower.mlir.pointers import address_of, store_word
from rudac.lower.mlir.syntax import braces
from rudac.runtime.artifacts.description import iree_version
from rudac.runtime.drivers.native import Functions, Item
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED
from tools.native import team

MACHINES = NAMED["cpu:x86-64-v2"], NAMED["cpu:aarch64"], NAMED["cpu:riscv64"]

_ATTRIBUTE = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"
_LAYOUT = "#hal.pipeline.layout<bindings = [#hal.pipeline.binding<storage_buffer>]>"

#: Runs the kernel that fills a buffer with `Functions`.
_LOCATE = """
util.func public @locate(%functions: !hal.buffer) attributes {iree.abi.stub, iree.reflection = {source = "DIGEST"}} {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %any = arith.constant -1 : i64
  %device = util.global.load @device : !hal.device
  %size = hal.buffer.length<%functions : !hal.buffer> : index
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("OneShot") categories("Dispatch")
      affinity(%any) : !hal.command_buffer
  %executable = hal.executable.lookup device(%device : !hal.device) executable(@team) : !hal.executable
  %kernel = hal.executable.lookup.function target(%executable : !hal.executable) function(@team::@cpu::@locate) : i64
  hal.command_buffer.dispatch<%commands : !hal.command_buffer> target(%executable : !hal.executable)[%kernel]
      workgroups([%one, %one, %one]) bindings([(%functions : !hal.buffer)[%zero, %size]]) flags("None")
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  %no_fence = util.null : !hal.fence
  %done = hal.fence.create device(%device : !hal.device) flags("None") : !hal.fence
  hal.device.queue.execute<%device : !hal.device> affinity(%any) wait(%no_fence) signal(%done) commands(%commands)
      flags("None")
  %forever = arith.constant -1 : i32
  %status = hal.fence.await until([%done]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "the team's kernel failed"
  util.return
}
"""

#: Sets items of a list, which Python can only append to. `%plan` has the list's new length, and then the position and
#: the `Item` of each item to set, as words. `%values` has their words in a row. `%memory` starts at address 1.
#: It is written with IREE's own instructions, since each one that is saved counts, and its jumps carry only i64.
_ASSIGN = f"""
util.func public @assign(%list: !util.list<?>, %plan: !util.buffer, %values: !util.buffer, %memory: !hal.buffer)
    attributes {{iree.abi.stub}} {{
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %c16 = arith.constant 16 : index
  %c24 = arith.constant 24 : index
  %integer = arith.constant {Item.INTEGER:d} : i32
  %float = arith.constant {Item.FLOAT:d} : i32
  %plan_size = util.buffer.size %plan : !util.buffer
  %size = util.buffer.size %values : !util.buffer
  %length = util.buffer.load %plan[%c0 for %c8] : !util.buffer{{%plan_size}} -> i64
  %length_index = arith.index_cast %length : i64 to index
  util.list.resize %list, %length_index : !util.list<?>
  cf.br ^test(%c8, %c0 : index, index)
^test(%step: index, %at: index):
  %has_more = arith.cmpi slt, %step, %plan_size : index
  cf.cond_br %has_more, ^item, ^end
^item:
  %c4 = arith.constant 4 : index
  %narrow_position = util.buffer.load %plan[%step for %c4] : !util.buffer{{%plan_size}} -> i32
  %position = arith.index_cast %narrow_position : i32 to index
  %kind_at = arith.addi %step, %c4 : index
  %kind = util.buffer.load %plan[%kind_at for %c4] : !util.buffer{{%plan_size}} -> i32
  %next_step = arith.addi %step, %c8 : index
  %second = arith.addi %at, %c8 : index
  %is_integer = arith.cmpi eq, %kind, %integer : i32
  cf.cond_br %is_integer, ^integer, ^other
^integer:
  %number = util.buffer.load %values[%at for %c8] : !util.buffer{{%size}} -> i64
  util.list.set %list[%position], %number : i64 -> !util.list<?>
  cf.br ^test(%next_step, %second : index, index)
^other:
  %is_float = arith.cmpi eq, %kind, %float : i32
  cf.cond_br %is_float, ^float, ^buffer
^float:
  %real = util.buffer.load %values[%at for %c8] : !util.buffer{{%size}} -> f64
  util.list.set %list[%position], %real : f64 -> !util.list<?>
  cf.br ^test(%next_step, %second : index, index)
^buffer:
  %third = arith.addi %at, %c16 : index
  %after = arith.addi %at, %c24 : index
  %address = util.buffer.load %values[%at for %c8] : !util.buffer{{%size}} -> i64
  %low = util.buffer.load %values[%second for %c8] : !util.buffer{{%size}} -> i64
  %span = util.buffer.load %values[%third for %c8] : !util.buffer{{%size}} -> i64
  %start = arith.addi %address, %low : i64
  %first_address = arith.constant 1 : i64
  %offset = arith.subi %start, %first_address : i64
  %offset_index = arith.index_cast %offset : i64 to index
  %span_index = arith.index_cast %span : i64 to index
  %part = hal.buffer.subspan<%memory : !hal.buffer>[%offset_index, %span_index] : !hal.buffer
  util.list.set %list[%position], %part : !hal.buffer -> !util.list<?>
  cf.br ^test(%next_step, %after : index, index)
^end:
  util.return
}}
"""


def _locating_kernel() -> str:
    code = Code()
    memref = code.handle(f"hal.interface.binding.subspan layout({_LAYOUT}) binding(0) : memref<1xi8>")
    functions = code.from_index(f"memref.extract_aligned_pointer_as_index {memref} : memref<1xi8> -> index")
    for write, count in team.FUNCTIONS:
        if field := getattr(Functions, write.__name__, None):
            store_word(functions + field.offset, address_of(code, write.__name__, count))
    return braces(f"func.func @locate() attributes {{{_ATTRIBUTE}}}", str(code), "return")


def _text(machine: Machine) -> str:
    grid = braces(
        "count(%x: !hal.device, %n: index) -> (index, index, index)", "hal.return %n, %n, %n : index, index, index"
    )
    variant = braces(
        "hal.executable.variant public @cpu target(#cpu)",
        f"hal.executable.export public @locate ordinal(0) layout({_LAYOUT}) {grid}",
        braces("builtin.module", _locating_kernel(), *team.definitions(machine.cpu.architecture, _ATTRIBUTE)),
    )
    module = braces(
        "module attributes {stream.affinity.default = #hal.device.affinity<@device>}",
        'util.global private @device = #hal.device.target<"local", [#cpu]> : !hal.device',
        _LOCATE,
        _ASSIGN,
        braces("hal.executable private @team", variant),
    )
    return f"#cpu = {executable_target(machine)}\n{module}\n"


def digest(machine: Machine) -> str:
    """The built module carries it, so that a test can tell when that is out of date."""
    return hashlib.sha256(f"{iree_version()} {_text(machine)}".encode()).hexdigest()


def source(machine: Machine) -> str:
    return _text(machine).replace("DIGEST", digest(machine))
