"""What `rudac check` runs: cases of the language and of every op, against NumPy. It needs neither pytest nor torch.

A case is a function that is given a `Call`, and raises an `AssertionError` if a result is wrong.
"""

from rudac.check import language, library
from rudac.check.comparison import Case

CASES: dict[str, Case] = {
    f"{group}: {case.__name__.replace('_', ' ')}": case
    for group, cases in (("language", language.CASES), ("ops", library.CASES))
    for case in cases
}
