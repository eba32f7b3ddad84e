"""Write SymForce's and wrenfold's headers for the SE3 edge error into a folder. It runs in their own environment.

Both get the same formula, in hatvee's layouts. It is shorter than one from their own geometry classes: Log needs no
sine, and has no guard at angle 0. A pose is the triple (t, v, w), where v and w make the quaternion.
"""

import logging
import re
import sys
from pathlib import Path

import numpy as np

WRENFOLD = """
#include <cmath>
#include <cstdint>
#include <wrenfold/span.h>
template <int rows> using Shape = wf::constant_value_pack<rows, 1>;
"""


def dot(a, b):
    return sum(x * y for x, y in zip(a, b, strict=True))


def cross(a, b):
    return np.array([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def matrix(v, w):
    x, y, z = v
    return np.array(
        [
            [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
            [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
            [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
        ]
    )


def between(X, Y):
    (t, v, w), (s, u, a) = X, Y
    return matrix(-v, w) @ (s - t), u * w - v * a - cross(v, u), w * a + dot(v, u)


def log(X, sym):
    t, v, w = X
    sine = sym.sqrt(dot(v, v))
    half = sym.atan(sine / w)
    theta = v * (2 * half / sine)
    c = (1 - half * w / sine) / dot(v, v)
    return np.concatenate([t - cross(theta, t) / 2 + cross(v, cross(v, t)) * c, theta])


def moves(X):
    """How the `params` change with each number of a tangent vector on the right."""
    _, v, w = X
    units = np.eye(3, dtype=int).astype(object)
    shifts = [[*column, 0, 0, 0, 0] for column in matrix(v, w).T]
    return shifts + [[0, 0, 0, *((e * w + cross(v, e)) / 2), -dot(v, e) / 2] for e in units]


def edge_outputs(a, b, z, sym):
    """The error, and both Jacobians by rows."""
    A, B, Z = ((np.array(x[:3]), np.array(x[3:6]), x[6]) for x in (a, b, z))
    error = log(between(Z, between(A, B)), sym)
    outputs = {"value": list(error)}
    for name, params, pose in ("J_a", a, A), ("J_b", b, B):
        outputs[name] = [dot([e.diff(x) for x in params], move) for e in error for move in moves(pose)]
    return outputs


def with_symforce(folder):
    import symforce

    symforce.set_epsilon_to_zero()
    logging.disable(logging.WARNING)  # that epsilon is zero
    import symforce.symbolic as sf
    from symforce.codegen import Codegen, CppConfig
    from symforce.values import Values

    inputs = {name: sf.V7.symbolic(name) for name in "abz"}
    outputs = edge_outputs(*(x.to_flat_list() for x in inputs.values()), sf)
    outputs = {name: sf.Matrix(numbers) for name, numbers in outputs.items()}
    made = Codegen(Values(**inputs), Values(**outputs), CppConfig(), name="edge").generate_function(folder / "symforce")
    source = made.generated_files[0].read_text()
    return re.sub(r"std::pow\((\w+), Scalar\(-2\)\)", r"(1 / (\1 * \1))", source)  # spare it a slow call


def with_wrenfold():
    from wrenfold import code_generation, sym
    from wrenfold.type_annotations import Vector7

    def edge(a: Vector7, b: Vector7, z: Vector7):
        outputs = edge_outputs(list(a), list(b), list(z), sym)
        return [code_generation.OutputArg(sym.vector(*numbers), name) for name, numbers in outputs.items()]

    return WRENFOLD + code_generation.generate_function(edge, code_generation.CppGenerator())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "SymForce.h").write_text(with_symforce(folder))
    (folder / "wrenfold.h").write_text(with_wrenfold())
