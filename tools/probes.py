"""The kernel that tests a GPU before its first use. `python -m tools.probes` compiles it for every target.

Run that after a change to this file, to the named targets or to IREE's version. `rudac.runtime.artifacts.probe` has
what each row must hold.
"""

import zipfile
from dataclasses import replace

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32
from rudac.runtime.artifacts.probe import ARCHIVE, PLANES, ROUNDS, member_name
from rudac.targets import cuda
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED


@rd.launch
def probe(inputs: Array[f32], out: Mut[Tensor[f32]], has_shuffle: Comptime[bool]) -> None:
    # On a device whose planes are not as it says, a position may be too large.
    me = rd.UNIT_POS % out.shape[1]
    out[0, me] = rd.plane_shuffle(f32(me), rd.PLANE_DIM - 1 - rd.UNIT_POS_PLANE) if has_shuffle else 0.0
    out[1, me] = rd.plane_sum(f32(me)) if has_shuffle else 0.0

    ring, held = rd.shared(rd.CUBE_DIM, f32), f32(me)
    for _ in range(ROUNDS):
        ring[me] = held + 1
        rd.sync_cube()
        held = ring[(me + rd.PLANE_DIM + 1) % rd.CUBE_DIM]
        rd.sync_cube()
    # Through a tensor too.
    out[2, me] = f32(me)
    rd.sync_cube()
    out[3, me] = out[2, rd.CUBE_DIM - 1 - me]
    rd.sync_cube()
    out[2, me] = held

    infinity, zero, one, half_ulp = inputs[0], inputs[1], inputs[2], inputs[3]
    out[4, me] = infinity - infinity
    out[5, me] = infinity * 0.0
    out[6, me] = rd.exp(rd.maximum(-infinity, -infinity * one) - one)
    out[7, me] = -one * zero

    out[8, me] = one + half_ulp
    out[9, me] = one + 3 * half_ulp
    out[10, me] = (one + half_ulp) - one


def machines() -> list[Machine]:
    gpus = [machine for machine in NAMED.values() if machine.is_gpu and machine.driver != "cuda"]
    bare = [replace(machine, lacks=(Capability.SHUFFLE.value,)) for machine in gpus if machine.driver == "vulkan"]
    return [NAMED[f"cuda:{cuda.OLDEST}"], *gpus, *bare]


def build() -> None:
    arguments = rd.Spec(["inputs"], f32), rd.Spec(["rows", "units"], f32)
    with zipfile.ZipFile(ARCHIVE, "w") as archive:
        for machine in machines():
            has_shuffle, units = machine.has(Capability.SHUFFLE), PLANES * machine.plane_dim
            artifact = rd.compile(probe, *arguments, has_shuffle, units=units, target=str(machine))
            archive.writestr(zipfile.ZipInfo(member_name(machine)), artifact._data, zipfile.ZIP_DEFLATED, 9)


if __name__ == "__main__":
    build()
