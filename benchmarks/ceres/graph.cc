// A pose graph under g2o's objective, with Jacobians by hand. The time is the least of three solves, without building.
// Usage: graph GOAL SECONDS cholmod|eigen amd|nesdis FIRST_RADIUS
#include "common.h"

using Eigen::Quaterniond;

// A pose is x, y and an angle. An edge holds its measurement, with the translation turned back by the angle, and the
// root of its information.
struct PlanarEdge : ceres::SizedCostFunction<3, 3, 3> {
  const double* z;
  PlanarEdge(const double* z) : z(z) {}

  bool Evaluate(double const* const* poses, double* r, double** J) const override {
    const double *a = poses[0], *b = poses[1];
    double c = cos(a[2] + z[2]), s = sin(a[2] + z[2]);
    double x = b[0] - a[0], y = b[1] - a[1];
    double u = c * x + s * y, v = -s * x + c * y;
    double angle = b[2] - a[2] - z[2];
    Map<const ByRows<3, 3>> root(z + 3);
    Map<Vector3d>{r} = root * Vector3d(u - z[0], v - z[1], angle - 2 * M_PI * nearbyint(angle / (2 * M_PI)));
    if (!J) return true;

    Matrix3d block;
    if (J[0]) {
      block << -c, -s, v, s, -c, -u, 0, 0, -1;
      Map<ByRows<3, 3>>{J[0]} = root * block;
    }
    if (J[1]) {
      block << c, s, 0, -s, c, 0, 0, 0, 1;
      Map<ByRows<3, 3>>{J[1]} = root * block;
    }
    return true;
  }
};

// A translation and a quaternion. Edges give their Jacobians in the tangent, so that of Plus only drops a column.
struct SpatialPose : ceres::Manifold {
  int AmbientSize() const override { return 7; }
  int TangentSize() const override { return 6; }

  bool Plus(const double* pose, const double* step, double* moved) const override {
    Vector3d w(step + 3);
    double angle = std::max(w.norm(), 1e-12);
    w *= sin(angle / 2) / angle;
    Map<Vector3d>{moved} = Vector3d(pose) + Vector3d(step);
    Map<Quaterniond>{moved + 3} = (Quaterniond(pose + 3) * Quaterniond(cos(angle / 2), w.x(), w.y(), w.z())).normalized();
    return true;
  }
  bool PlusJacobian(const double*, double* J) const override {
    Map<ByRows<7, 6>>{J}.setIdentity();
    return true;
  }
  bool Minus(const double*, const double*, double*) const override { return false; }
  bool MinusJacobian(const double*, double*) const override { return false; }
};

struct SpatialEdge : ceres::SizedCostFunction<6, 7, 7> {
  const double* z;
  SpatialEdge(const double* z) : z(z) {}

  bool Evaluate(double const* const* poses, double* r, double** J) const override {
    Quaterniond z_inverse = Quaterniond(z + 3).conjugate();
    Quaterniond a_inverse = Quaterniond(poses[0] + 3).conjugate();
    Quaterniond e = z_inverse * a_inverse * Quaterniond(poses[1] + 3);
    if (e.w() < 0) e.coeffs() *= -1;
    Matrix3d Z = z_inverse.toRotationMatrix(), A = a_inverse.toRotationMatrix();
    Vector3d t = A * (Vector3d(poses[1]) - Vector3d(poses[0]));
    Eigen::Matrix<double, 6, 1> error;
    error << Z * (t - Vector3d(z)), e.vec();
    Map<const ByRows<6, 6>> root(z + 7);
    Map<Eigen::Matrix<double, 6, 1>>{r} = root * error;
    if (!J) return true;

    ByRows<6, 7> block;
    Matrix3d ZA = Z * A, I = Matrix3d::Identity();
    if (J[0]) {
      block.setZero();
      block.block<3, 3>(0, 0) = -ZA;
      block.block<3, 3>(0, 3) = Z * hat(t);
      block.block<3, 3>(3, 3) = -0.5 * (e.w() * I - hat(e.vec())) * Z;
      Map<ByRows<6, 7>>{J[0]} = root.lazyProduct(block);
    }
    if (J[1]) {
      block.setZero();
      block.block<3, 3>(0, 0) = ZA;
      block.block<3, 3>(3, 3) = 0.5 * (e.w() * I + hat(e.vec()));
      Map<ByRows<6, 7>>{J[1]} = root.lazyProduct(block);
    }
    return true;
  }
};

int main(int, char** arguments) {
  auto counts = read_array<int>(3);
  bool planar = counts[0] == 2;
  int pose_count = counts[1], edge_count = counts[2];
  int pose_size = planar ? 3 : 7, edge_size = planar ? 3 + 9 : 7 + 36;
  auto ends = read_array<int>(2 * edge_count);
  auto start = read_array<double>(pose_size * pose_count);
  auto edges = read_array<double>(edge_size * edge_count);

  double least = INFINITY;
  ceres::Solver::Summary summary;
  for (int round = 0; round < 3; round++) {
    auto poses = start;
    ceres::Problem problem;
    if (!planar) {
      auto* manifold = new SpatialPose;
      for (int i = 0; i < pose_count; i++) problem.AddParameterBlock(&poses[7 * i], 7, manifold);
    }
    for (int k = 0; k < edge_count; k++) {
      const double* z = &edges[edge_size * k];
      auto* edge = planar ? static_cast<ceres::CostFunction*>(new PlanarEdge(z)) : new SpatialEdge(z);
      problem.AddResidualBlock(edge, nullptr, &poses[pose_size * ends[2 * k]], &poses[pose_size * ends[2 * k + 1]]);
    }
    problem.SetParameterBlockConstant(&poses[0]);

    double began = cpu_seconds();
    Finish finish(atof(arguments[1]), began + atof(arguments[2]));
    ceres::Solver::Options options;
    options.callbacks = {&finish};
    options.logging_type = ceres::SILENT;
    options.max_num_iterations = 15;
    options.linear_solver_type = ceres::SPARSE_NORMAL_CHOLESKY;
    options.sparse_linear_algebra_library_type =
        std::string(arguments[3]) == "cholmod" ? ceres::SUITE_SPARSE : ceres::EIGEN_SPARSE;
    options.linear_solver_ordering_type = std::string(arguments[4]) == "amd" ? ceres::AMD : ceres::NESDIS;
    options.initial_trust_region_radius = atof(arguments[5]);
    options.jacobi_scaling = false;
    options.use_nonmonotonic_steps = true;
    ceres::Solve(options, &problem, &summary);
    least = std::min(least, cpu_seconds() - began);
    if (finish.reached_at < 0) break;
  }
  report(least, summary);
}
