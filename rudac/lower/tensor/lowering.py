"""Replaces each group of ops on whole tensors by the host code and the launches that compute it."""

from functools import partial

from rudac.ir.builder import Builder
from rudac.ir.core import Op, Program
from rudac.lower.tensor.fusion.passes import replace_groups
from rudac.lower.tensor.groups import Group
from rudac.lower.tensor.kernels import cpu_maps, gpu_maps
from rudac.lower.tensor.kernels.reductions import launch_reductions
from rudac.lower.tensor.kernels.scans import launch_scan
from rudac.lower.tensor.products.schedules import lower_product
from rudac.lower.tensor.writer import Writer
from rudac.targets.machine import Machine


def _lower_group(host: Builder, group: Group, machine: Machine) -> None:
    w = Writer(host, machine)
    if product := group.product:
        prologues: dict[int, Op] = {position: member.op for position, member in product.producers.items()}
        epilogue = None if group.last is product else group.last.op
        lower_product(host, product.op, machine, prologues.get(0), prologues.get(1), epilogue)
    elif group.last.op.name == "tensor_scan":
        launch_scan(w, group)
    elif not group.has_only_maps:
        launch_reductions(w, group)
    elif machine.is_gpu:
        gpu_maps.launch_map(w, group)
    else:
        cpu_maps.launch_map(w, group)


def lower_tensor_ops(program: Program, machine: Machine) -> None:
    replace_groups(program, machine, partial(_lower_group, machine=machine))
