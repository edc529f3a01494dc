"""The schedules of a group that reduces or scans. The host picks one from the sizes, and sets its numbers.

They never depend on the number of cores, so neither do the results.
"""

from rudac.lower.tensor.kernels.planes import cpu_plane_dim
from rudac.lower.tensor.kernels.rows import Rows, Schedule
from rudac.lower.tensor.writer import Expr, ceil_div

#: A schedule, and when it is taken.
Choice = tuple[Expr, Schedule]

#: A CPU's cube takes about so many elements, if rows are short.
_CUBE_ELEMENTS = 8192
#: Fewer rows than this are cut into pieces, of at least so many elements.
_FEW_ROWS = 16
_PIECE_ELEMENTS = 32768
_MAX_CPU_PIECES = 64
#: If fewer elements than this lie side by side, vectors are gathered along the other axis.
_SHORT_LINE = 24
#: A plane that walked down whole columns would miss the cache in every row. So pieces are bands of so many rows.
_BAND = 32
_MAX_BANDS = 256

#: A GPU is busy with so many cubes.
_GPU_CUBES = 1024
_GPU_TRIPS = 16
#: A team grows until each of its units has so few elements.
_ELEMENTS_PER_UNIT = 4
_MAX_PIECES_PER_UNIT = 128


def _plane_for_each_row(rows: Rows, plane_dim: int) -> Schedule:
    w = rows.w
    count = rows.rows.size * w.product(axis.size for axis in rows.outer)
    pieces = w.select(count < _FEW_ROWS, (rows.most // _PIECE_ELEMENTS).min(_MAX_CPU_PIECES).max(1), 1)
    steps = w(1) if rows.rows.size.const == 1 else (_CUBE_ELEMENTS // rows.most.max(1)).max(1)
    return Schedule(plane_dim, plane_dim, w(plane_dim.bit_length() - 1), 128, w.on_host(pieces), w.on_host(steps))


def _lane_for_each_row(rows: Rows, plane_dim: int, may_split: bool) -> Schedule:
    w = rows.w
    # Each later pass reads the results of all the pieces again.
    band = _BAND if len(rows.passes) == 1 else 8 * _BAND
    is_large = rows.most * rows.rows.size >= 2 * _PIECE_ELEMENTS
    pieces = w.select(is_large & may_split, (rows.most // band).min(_MAX_BANDS * _BAND // band).max(1), 1)
    steps = (_CUBE_ELEMENTS // (ceil_div(rows.most, pieces) * plane_dim).max(1)).max(1)
    return Schedule(plane_dim, plane_dim, w(0), _BAND, w.on_host(pieces), w.on_host(steps))


def _cpu_reductions(rows: Rows) -> list[Choice]:
    """Lanes run along the contiguous axis. The other schedule gathers, so one register is wide enough for it."""
    machine = rows.w.machine
    wide, narrow = cpu_plane_dim(rows.group, machine), machine.plane_dim
    if rows.is_column_major:
        gathers = (rows.rows.size < narrow) & (rows.longest > rows.rows.size)
        return [(~gathers, _lane_for_each_row(rows, wide, True)), (gathers, _plane_for_each_row(rows, narrow))]
    if rows.rows.size.const == 1:
        return [(rows.w(True), _plane_for_each_row(rows, wide))]
    gathers = (rows.longest < _SHORT_LINE) & (rows.rows.size > rows.longest // 4)
    return [(~gathers, _plane_for_each_row(rows, wide)), (gathers, _lane_for_each_row(rows, narrow, True))]


def _gpu_schedule(rows: Rows, units: int) -> Schedule:
    """Neighbouring units read neighbouring elements: of one row, or if columns are contiguous, of one column."""
    w = rows.w
    team_bits = w(0)
    for bits in range(1, units.bit_length()):
        team_bits = w.select(rows.longest > _ELEMENTS_PER_UNIT << (bits - 1), bits, team_bits)
    if rows.is_column_major:
        team_bits = w.select(rows.rows.size >= w.machine.plane_dim // 4, 0, team_bits)
    whole = Schedule(units, w.machine.plane_dim, w.on_host(team_bits), _GPU_TRIPS, w(1), w(1))
    cubes = whole.cubes_for(rows.rows.size) * w.product(axis.size for axis in rows.outer)
    # Pieces cost a launch for each pass, so they have to bring several times the cubes.
    pieces = (_GPU_CUBES // cubes.max(1)).min(rows.most // whole.span).min(whole.team * _MAX_PIECES_PER_UNIT)
    return whole._replace(pieces=w.on_host(w.select(pieces < 4, 1, pieces)))


def for_reductions(rows: Rows) -> list[Choice]:
    machine = rows.w.machine
    if not machine.is_gpu:
        return _cpu_reductions(rows)
    units = max(1 << (machine.default_units.bit_length() - 1), machine.plane_dim)
    return [(rows.w(True), _gpu_schedule(rows, units))]


def for_scan(rows: Rows) -> Schedule:
    """A CPU scans each row in order, and so rounds as NumPy does. On a GPU a team is at most a plane."""
    machine = rows.w.machine
    if machine.is_gpu:
        return _gpu_schedule(rows, machine.plane_dim)
    plane_dim = cpu_plane_dim(rows.group, machine) if rows.is_column_major else 1
    return _lane_for_each_row(rows, plane_dim, may_split=False)
