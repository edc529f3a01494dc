# TEMPORARY: the whole file.
from rudac.ir.accessors import Launch
from rudac.ir.core import Op
from rudac.lower.passes.uniformity import Scope, Uniformity

Level = Scope


class Spreads(Uniformity):
    def __init__(self, launch: Op) -> None:
        super().__init__(Launch(launch))
        self.width = self.plane_dim

    level, exit_level = Uniformity.scope, Uniformity.exit_scope
    pattern, lanes = Uniformity.lane_offsets, Uniformity.lane_values
