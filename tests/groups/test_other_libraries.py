"""What docs/other-libraries.md says of GTSAM's matrices."""

import gtsam
import numpy as np
from numpy.testing import assert_allclose

from hatvee import SE3, SE23, SO3, Sim3

R, T, V = SO3.exp([0.1, 0.2, 0.3]), np.array([1.0, 2, 3]), np.array([4.0, 5, 6])


def test_a_nav_state_has_its_last_two_columns_swapped():
    swap = [0, 1, 2, 4, 3]
    matrix = gtsam.NavState(gtsam.Rot3(R.as_matrix()), T, V).matrix()
    assert SE23.from_matrix(matrix[swap][:, swap]).approx_equal(SE23.from_parts(R, T, V))


def test_a_similarity_is_divided_by_its_scale():
    theirs = gtsam.Similarity3(gtsam.Rot3(R.as_matrix()), T, 2.0)
    ours = Sim3.from_matrix(theirs.matrix() * theirs.scale())
    assert_allclose(ours.apply(V), theirs.transformFrom(V))
    assert_allclose(ours.translation, theirs.scale() * theirs.translation())


def test_the_adjoint_has_its_halves_swapped():
    X = SE3.from_parts(R, T)
    assert_allclose(np.roll(gtsam.Pose3(X.as_matrix()).AdjointMap(), 3, axis=(0, 1)), X.adjoint(), atol=1e-15)
