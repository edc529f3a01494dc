"""The checked-in coefficients, against the script that makes them."""

from tools import fit_polynomials


def test_the_coefficients_are_what_the_script_writes():
    assert fit_polynomials.OUTPUT.read_text() == fit_polynomials.source(), "run python -m tools.fit_polynomials"
