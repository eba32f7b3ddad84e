import numpy as np
import pytest


@pytest.fixture
def random_cov(rng):
    """Makes covariances with unequal variances and strong correlations, so that a wrong side or order shows."""

    def make(n, sigma=0.01, batch=()):
        A = sigma * (rng.standard_normal((*batch, n, n)) / np.sqrt(n) + np.diag(np.linspace(0.3, 2, n)))
        return A @ A.swapaxes(-1, -2) + 0.01 * sigma**2 * np.eye(n)

    return make
