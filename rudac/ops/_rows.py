# TEMPORARY
from rudac.ops._common.checks import check_layout as check_layout
from rudac.ops._common.checks import to_numpy
from rudac.ops._common.numerics import compute_type

elements, wide_type = to_numpy, compute_type
