"""`hatvee compile`."""

import subprocess
import sys

DRIVE = """
import numpy as np, hatvee as hv
from hatvee import compiling

compiling.listeners.append(lambda: print("compiled"))
smoother = hv.Smoother(lag=1.0)
x = smoother.variable(hv.SE3.identity() @ hv.SE3.exp(np.ones(6)), time=0.0)
smoother.prior(x, hv.Gaussian(hv.SE3.identity(), 0.1))
smoother.update()
print(smoother.gaussian(x).cov[0, 0].round(3))
"""


def test_a_program_without_formulas_of_its_own_compiles_nothing_afterwards():
    subprocess.run([sys.executable, "-m", "hatvee", "compile"], check=True, capture_output=True)
    assert subprocess.check_output([sys.executable, "-c", DRIVE], text=True).split() == ["0.1"]
