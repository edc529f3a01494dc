"""Flash attention. Start with `algorithm`, which has the equations.

| module | job |
|---|---|
| `programs`, `append`, `streaming`, `lost_sums` | The public programs. |
| `options`, `checks` | The options that they share, and how those are checked and made into a `Problem`. |
| `schedule` | The kernels: which cube takes which blocks, in what order, and which blocks are skipped. |
| `algorithm` | The forward and backward passes. |
| `scores`, `dropout`, `saved`, `blocks` | What the algorithm reads and computes in one block of queries by keys. |
| `problem`, `cache`, `tokens`, `tiling` | A call as the kernels see it, with its tile sizes. |

A module imports only from its own row and those below it.
"""

from rudac.ops._attention.append import append_to_cache
from rudac.ops._attention.programs import attention, attention_backward
from rudac.ops._attention.streaming import attention_backward_step, attention_finish, attention_start, attention_step

__all__ = [
    "append_to_cache",
    "attention",
    "attention_backward",
    "attention_backward_step",
    "attention_finish",
    "attention_start",
    "attention_step",
]
