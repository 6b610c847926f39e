import numpy as np

from hil_controller.synthesis.basis import evaluate_monomials, list_exponents


def test_monomials_are_ordered_as_their_exponents():
    x = np.random.default_rng(0).normal(size=(3, 5))
    expected = [np.prod(x.T**exponents, axis=1) for exponents in np.array(list_exponents(3, 5))]
    assert np.allclose(evaluate_monomials(x, 5), expected)
