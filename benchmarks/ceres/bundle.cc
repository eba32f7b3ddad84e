// Bundle adjustment in BAL's camera model, with Jacobians by hand. Building the problem is timed, and reading is not.
// Usage: bundle GOAL SECONDS dense|sparse|iterative FIRST_RADIUS
#include "common.h"

// A camera's rotation and its left Jacobian. They are computed once for all its sightings.
struct Rotation {
  Matrix3d R, left_jacobian;
};

struct Rotations : ceres::EvaluationCallback {
  const std::vector<double>& cameras;
  std::vector<Rotation> of_camera;
  Rotations(const std::vector<double>& cameras) : cameras(cameras), of_camera(cameras.size() / 9) {}

  void PrepareForEvaluation(bool, bool) override {
    for (size_t i = 0; i < of_camera.size(); i++) {
      Vector3d w(&cameras[9 * i]);
      Matrix3d W = hat(w);
      double angle = std::max(w.norm(), 1e-6);
      double b = 2 * pow(sin(angle / 2) / angle, 2);
      double c = (angle - sin(angle)) / (angle * angle * angle);
      of_camera[i].R = Matrix3d::Identity() + sin(angle) / angle * W + b * W * W;
      of_camera[i].left_jacobian = Matrix3d::Identity() + b * W + c * W * W;
    }
  }
};

struct Sighting : ceres::SizedCostFunction<2, 9, 3> {
  double x, y;
  const Rotation* rotation;
  Sighting(const double* pixel, const Rotation* rotation) : x(pixel[0]), y(pixel[1]), rotation(rotation) {}

  bool Evaluate(double const* const* variables, double* r, double** J) const override {
    const double* camera = variables[0];
    double f = camera[6], k1 = camera[7], k2 = camera[8];
    Vector3d turned = rotation->R * Vector3d(variables[1]);
    Vector3d seen = turned + Vector3d(camera + 3);
    double z = -1 / seen.z(), u = seen.x() * z, v = seen.y() * z;
    double s = u * u + v * v;
    double distortion = 1 + s * (k1 + k2 * s);
    r[0] = f * distortion * u - x;
    r[1] = f * distortion * v - y;
    if (!J) return true;

    double slope = 2 * (k1 + 2 * k2 * s);
    double uu = f * (distortion + slope * u * u) * z;
    double uv = f * slope * u * v * z;
    double vv = f * (distortion + slope * v * v) * z;
    Eigen::Matrix<double, 2, 3> by_seen;
    by_seen << uu, uv, uu * u + uv * v, uv, vv, uv * u + vv * v;
    if (J[0]) {
      Map<ByRows<2, 9>> by_camera(J[0]);
      by_camera.leftCols<3>() = -(by_seen * hat(turned)) * rotation->left_jacobian;
      by_camera.middleCols<3>(3) = by_seen;
      by_camera.rightCols<3>() << distortion * u, f * s * u, f * s * s * u, distortion * v, f * s * v, f * s * s * v;
    }
    if (J[1]) Map<ByRows<2, 3>>{J[1]} = by_seen * rotation->R;
    return true;
  }
};

int main(int, char** arguments) {
  auto counts = read_array<int>(3);
  int camera_count = counts[0], point_count = counts[1], sightings = counts[2];
  auto camera_of = read_array<int>(sightings);
  auto point_of = read_array<int>(sightings);
  auto pixels = read_array<double>(2 * sightings);
  auto cameras = read_array<double>(9 * camera_count);
  auto points = read_array<double>(3 * point_count);
  std::string solver = arguments[3];

  double start = cpu_seconds();
  Rotations rotations(cameras);
  ceres::Problem::Options problem_options;
  problem_options.disable_all_safety_checks = true;
  problem_options.evaluation_callback = &rotations;
  ceres::Problem problem(problem_options);
  for (int k = 0; k < sightings; k++) {
    auto* sighting = new Sighting(&pixels[2 * k], &rotations.of_camera[camera_of[k]]);
    problem.AddResidualBlock(sighting, nullptr, &cameras[9 * camera_of[k]], &points[3 * point_of[k]]);
  }

  Finish finish(atof(arguments[1]), start + atof(arguments[2]));
  ceres::Solver::Options options;
  options.callbacks = {&finish};
  options.logging_type = ceres::SILENT;
  options.max_num_iterations = 200;
  options.function_tolerance = 1e-9;
  options.parameter_tolerance = 1e-14;
  options.initial_trust_region_radius = atof(arguments[4]);
  options.linear_solver_type = solver == "dense"    ? ceres::DENSE_SCHUR
                               : solver == "sparse" ? ceres::SPARSE_SCHUR
                                                    : ceres::ITERATIVE_SCHUR;
  options.dense_linear_algebra_library_type = ceres::LAPACK;
  options.preconditioner_type = ceres::SCHUR_JACOBI;
  options.linear_solver_ordering = std::make_shared<ceres::ParameterBlockOrdering>();
  for (int j = 0; j < point_count; j++) options.linear_solver_ordering->AddElementToGroup(&points[3 * j], 0);
  for (int i = 0; i < camera_count; i++) options.linear_solver_ordering->AddElementToGroup(&cameras[9 * i], 1);

  ceres::Solver::Summary summary;
  ceres::Solve(options, &problem, &summary);
  report((finish.reached_at >= 0 ? finish.reached_at : cpu_seconds()) - start, summary);
}
