"""The ops' backward passes, as `rd.grad` and `rd.vjp` call them. Importing a module gives its ops theirs.

The ops that are left out change a state in place, or are backward passes themselves, or take or give quantised weights.
"""

from rudac.ops._gradients import attention, gates, layers, recurrences  # noqa: F401
