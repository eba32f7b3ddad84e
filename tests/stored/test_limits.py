"""A stored solution keeps its bounds, constraints and parts. Version 1 had none, so the samples cannot hold them.

`limits2.pickle` is `pickle.dumps(solved())` as version 2 wrote it. Never write it again.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hatvee as hv


def solved():
    """Two parts. The first ends on a bound and on the constraint, and the second on neither."""
    problem = hv.Problem()
    x = problem.variable(np.zeros((2, 3)), upper=[1.0, np.inf, np.inf], name="x")
    term = problem.add(np.subtract, x, [[4.0, -2.0, -2.0], [0.5, 1.0, 2.0]])
    total = problem.constrain(np.sum, x, lower=0.0)
    return problem.solve(), x, term, total


@pytest.mark.parametrize("source", ["version 2", "stored again", "new"])
def test_a_solution_keeps_its_limits(source):
    data = pickle.dumps(solved()) if source == "new" else Path(__file__).with_name("limits2.pickle").read_bytes()
    if source == "stored again":
        data = pickle.dumps(pickle.loads(data))
    solution, x, term, total = pickle.loads(data)

    assert solution.converged and solution.violation < 1e-8
    assert_allclose(solution[x], [[1, -0.5, -0.5], [0.5, 1, 2]], atol=1e-6)
    assert_allclose(solution.residuals(term), [[-3, 1.5, 1.5], [0, 0, 0]], atol=1e-6)
    assert_allclose(solution.residuals(total), [0, 3.5], atol=1e-6)
    assert_allclose(solution.multipliers(total), [3, 0], atol=1e-5)
    assert_allclose(solution.multipliers(x), [[-9, 0, 0], [0, 0, 0]], atol=1e-5)
    assert_allclose(solution.outcome(x).cost, [13.5, 0], atol=1e-6)
    assert_allclose(solution.covariance(x), [[[0, 0, 0], [0, 0.5, -0.5], [0, -0.5, 0.5]], np.eye(3)], atol=1e-9)
