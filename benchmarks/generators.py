"""Write SymForce's and wrenfold's headers for the SE3 edge error into a folder. It runs in their own environment.

Both take hatvee's layouts. Neither has a guard at angle 0, which would only slow it down.
"""

import sys
import warnings
from pathlib import Path

WRENFOLD = """
#include <cmath>
#include <cstdint>
#include <wrenfold/span.h>
template <int rows> using Shape = wf::constant_value_pack<rows, 1>;
"""


def with_symforce(folder):
    import symforce

    symforce.set_epsilon_to_zero()
    warnings.simplefilter("ignore")  # that epsilon is zero
    import symforce.symbolic as sf
    from symforce.codegen import Codegen, CppConfig
    from symforce.geo.unsupported.pose3_se3 import Pose3_SE3
    from symforce.values import Values

    order = [3, 4, 5, 0, 1, 2]  # SymForce has the rotation first
    inputs = Values(**{name: sf.V7.symbolic(name) for name in "abz"})
    a, b, z = (Pose3_SE3(sf.Rot3.from_storage(x[3:, 0].to_flat_list()), x[:3, 0]) for x in inputs.values())
    error = sf.V6(z.local_coordinates(a.between(b)))
    outputs = Values(value=sf.V6([error[i] for i in order]))
    for name, pose in {"J_a": a, "J_b": b}.items():
        J = error.jacobian(sf.V7(pose.to_storage())) * pose.storage_D_tangent()
        outputs[name] = sf.Matrix([J[i, j] for i in order for j in order])
    made = Codegen(inputs, outputs, CppConfig(), name="edge").generate_function(folder / "symforce")
    return made.generated_files[0].read_text()


def with_wrenfold():
    from wrenfold import code_generation, sym, type_annotations
    from wrenfold.geometry import Quaternion

    def pose(params):
        return Quaternion.from_xyzw(params[3:]), params[:3]

    def between(X, Y):
        back = X[0].conjugate()
        return back * Y[0], back.to_rotation_matrix() * (Y[1] - X[1])

    def log(rotation, t):
        x, y, z = theta = rotation.to_rotation_vector(epsilon=None)
        K = sym.matrix([[0, -z, y], [z, 0, -x], [-y, x, 0]])
        angle = sym.sqrt(x * x + y * y + z * z)
        c = (1 - angle * sym.cos(angle / 2) / (2 * sym.sin(angle / 2))) / (x * x + y * y + z * z)
        return sym.vstack([t - K * t / 2 + c * (K * (K * t)), theta])

    def jacobian(error, params):
        rotation, t = pose(params)
        in_translation = sym.jacobian(error, t) * rotation.to_rotation_matrix()
        in_rotation = sym.jacobian(error, rotation.to_vector_wxyz()) * rotation.right_retract_derivative()
        return sym.hstack([in_translation, in_rotation]).reshape(36, 1)

    def edge(a: type_annotations.Vector7, b: type_annotations.Vector7, z: type_annotations.Vector7):
        error = log(*between(pose(z), between(pose(a), pose(b))))
        outputs = {"value": error, "J_a": jacobian(error, a), "J_b": jacobian(error, b)}
        return [code_generation.OutputArg(value, name) for name, value in outputs.items()]

    return WRENFOLD + code_generation.generate_function(edge, code_generation.CppGenerator())


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "SymForce.h").write_text(with_symforce(folder))
    (folder / "wrenfold.h").write_text(with_wrenfold())
