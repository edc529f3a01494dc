"""A batch's padding, as a row of bytes for each sequence.

Every call of a model comes here. On so few elements, one call of torch or NumPy would take as long as all of it.
"""

import numpy as np
import torch
from torch import Tensor

from rudac.torch._transformers.masks.visibility import Visibility

#: The bytes of a key that is padding, and of one that is not.
HIDDEN, REAL = b"\0", b"\1"


def rows_of(padding: Tensor | None, batch: int, length: int) -> list[bytes]:
    """From booleans [batch, token]. As in transformers, a row that is shorter than `length` ends in padding."""
    if padding is None:
        return [REAL * length] * batch
    data, width = padding.numpy(force=True).tobytes(), padding.shape[1]
    return [data[row * width : (row + 1) * width].ljust(length, HIDDEN) for row in range(batch)]


def _as_array(rows: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(rows), np.bool_).reshape(len(rows), -1)


def _in_reach(pattern: Visibility, row: bytes) -> bytes:
    """The row, with all that the first query does not reach as padding."""
    left, right = pattern.reach()
    first = 0 if left is None else min(max(pattern.diagonal - left, 0), len(row))
    end = len(row) if right is None else max(pattern.diagonal + right + 1, 0)
    return (HIDDEN * first + row[first:end]).ljust(len(row), HIDDEN)


def with_padding(pattern: Visibility, rows: list[bytes], queries: int, device: torch.device) -> Visibility:
    """`pattern`, in which no padding is seen."""
    if queries == 1:
        pattern, rows = Visibility(), [_in_reach(pattern, row) for row in rows]
    starts = [max(row.find(REAL), 0) for row in rows]
    ends = [row.rfind(REAL) + 1 for row in rows]
    if any(HIDDEN in row[start:end] for row, start, end in zip(rows, starts, ends, strict=True)):
        return pattern._replace(mask=torch.tensor(_as_array(rows)[:, None, None], device=device))
    return pattern._replace(
        k_starts=torch.tensor(starts, device=device) if max(starts) > 0 else None,
        k_lengths=torch.tensor(ends, device=device) if min(ends) < len(rows[0]) else None,
    )


def cut_after_last(blind: Tensor) -> Tensor | None:
    """Booleans [batch, query], without the queries after the last that is marked. None if none is."""
    marked = blind.any(0).nonzero()
    return blind[:, : int(marked[-1]) + 1] if len(marked) else None


def blind_queries(pattern: Visibility, rows: list[bytes], queries: int, device: torch.device) -> Tensor | None:
    """Booleans [batch, query] for the queries that reach only padding, cut after the last of them."""
    left, right = pattern.reach()
    # Unless a window moves on, each query reaches all that the first one does.
    if (left is None or queries == 1) and all(REAL in _in_reach(pattern, row) for row in rows):
        return None
    keys = len(rows[0])
    position = pattern.diagonal + np.arange(queries)
    first = np.zeros(queries, np.int64) if left is None else (position - left).clip(0, keys)
    end = np.full(queries, keys) if right is None else (position + right + 1).clip(0, keys)
    real_before = np.zeros((len(rows), keys + 1), np.int64)
    np.cumsum(_as_array(rows), 1, out=real_before[:, 1:])
    return cut_after_last(torch.tensor(real_before[:, end] <= real_before[:, first], device=device))
