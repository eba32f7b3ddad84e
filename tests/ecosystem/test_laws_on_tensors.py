"""The law suite on PyTorch and JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

import hatvee as hv
from hatvee import testing

jax.config.update("jax_enable_x64", True)


@pytest.fixture(autouse=True)
def quick_compilation():
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


GROUPS = [hv.SO2, hv.SO3, hv.SE2, hv.SE3, hv.SE23, hv.Sim3, hv.Product(rotation=hv.SO3, bias=hv.Rn(2)), hv.SO(4)]
LIBRARIES = {"torch": torch.tensor, "jax": jnp.asarray}
if torch.cuda.is_available():
    LIBRARIES["cuda"] = partial(torch.tensor, device="cuda")


@pytest.mark.parametrize("G", GROUPS, ids=repr)
@pytest.mark.parametrize("library", LIBRARIES)
def test_laws(G, library):
    assert testing.check(G, convert=LIBRARIES[library]) == testing.laws_of(G)
