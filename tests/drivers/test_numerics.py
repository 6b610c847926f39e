import numpy as np
import pytest

from hil_drivers.numerics import compute_jacobian


def test_jacobian_has_a_row_per_output_and_a_step_per_coordinate():
    def compute_values(rows):
        x, y = rows.T
        return np.column_stack([x * y, np.sin(x), 1e-12 * y**3])

    jacobian = compute_jacobian(compute_values, [0.5, 2e6], np.array([1e-5, 10.0]))
    assert jacobian == pytest.approx(np.array([[2e6, 0.5], [np.cos(0.5), 0.0], [0.0, 12.0]]), rel=1e-8)
