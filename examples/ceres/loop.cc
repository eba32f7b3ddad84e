// A loop of poses, optimised by Ceres 2.1 or later with a residual that hatvee exported.
//
//     python examples/ceres/export.py build/loop
//     c++ -O2 -std=c++17 -Ibuild/loop -I/usr/include/eigen3 examples/ceres/loop.cc -lceres -lglog -o build/loop/loop
//     build/loop/loop

#include <ceres/ceres.h>

#include <array>
#include <cstdio>
#include <vector>

#include "edge.h"
#include "pose_minus.h"
#include "pose_plus.h"

using Pose = std::array<double, 7>;  // x y z qx qy qz qw
using Tangent = std::array<double, 6>;
template <int rows, int columns>
using Matrix = Eigen::Matrix<double, rows, columns, Eigen::RowMajor>;

// Ceres multiplies a cost function's 6 x 7 Jacobian by the manifold's 7 x 6 PlusJacobian. The exported J is that product
// already, so these two give [J 0] and [I; 0].

class EdgeCost : public ceres::SizedCostFunction<6, 7, 7> {
public:
    explicit EdgeCost(const Pose &measured) : measured_(measured) {}

    bool Evaluate(const double *const *poses, double *residual, double **jacobians) const override {
        Matrix<6, 6> J[2];
        double *wanted[2];
        for (int k = 0; k < 2; k++) wanted[k] = jacobians && jacobians[k] ? J[k].data() : nullptr;

        edge(poses[0], poses[1], measured_.data(), residual, wanted[0], wanted[1]);

        for (int k = 0; k < 2; k++) {
            if (wanted[k]) Matrix<6, 7>::Map(jacobians[k]) << J[k], Eigen::Matrix<double, 6, 1>::Zero();
        }
        return true;
    }

private:
    Pose measured_;
};

class PoseManifold : public ceres::Manifold {
public:
    int AmbientSize() const override { return 7; }
    int TangentSize() const override { return 6; }

    bool Plus(const double *x, const double *delta, double *moved) const override {
        pose_plus(x, delta, moved);
        return true;
    }
    bool Minus(const double *y, const double *x, double *delta) const override {
        pose_minus(y, x, delta);
        return true;
    }
    bool PlusJacobian(const double *, double *jacobian) const override {
        Matrix<7, 6>::Map(jacobian).setIdentity();
        return true;
    }
    bool MinusJacobian(const double *, double *jacobian) const override {
        Matrix<6, 7>::Map(jacobian).setIdentity();
        return true;
    }
};

static Pose plus(Pose x, const Tangent &delta) {
    pose_plus(x.data(), delta.data(), x.data());
    return x;
}

int main() {
    // The robot drives round a circle in equal steps. Its first guess comes from odometry that drifts.
    const int count = 12;
    const double turn = 2 * M_PI / count;
    const Pose identity = {0, 0, 0, 0, 0, 0, 1};
    const Pose step = plus(identity, {1, 0, 0, 0, 0, turn});
    std::vector<Pose> poses = {identity};
    for (int i = 1; i < count; i++) poses.push_back(plus(poses.back(), {1.1, 0, 0.05, 0.02, -0.03, 0.9 * turn}));

    ceres::Problem problem;
    for (Pose &pose : poses) problem.AddParameterBlock(pose.data(), 7, new PoseManifold);
    problem.SetParameterBlockConstant(poses[0].data());
    for (int i = 0; i < count; i++) {
        problem.AddResidualBlock(new EdgeCost(step), nullptr, poses[i].data(), poses[(i + 1) % count].data());
    }

    ceres::Solver::Summary summary;
    ceres::Solve(ceres::Solver::Options(), &problem, &summary);
    std::printf("%s\n", summary.BriefReport().c_str());
    std::printf("Halfway round, y is %.6f m; the circle's diameter is %.6f m\n", poses[count / 2][1], 2 / turn);
    return summary.termination_type == ceres::CONVERGENCE ? 0 : 1;
}
