// What both programs share. Each reads arrays from its standard input, and prints one JSON object.
#include <ceres/ceres.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string>
#include <vector>

using Eigen::Map;
using Eigen::Matrix3d;
using Eigen::Vector3d;
template <int Rows, int Columns>
using ByRows = Eigen::Matrix<double, Rows, Columns, Eigen::RowMajor>;

inline double cpu_seconds() { return double(clock()) / CLOCKS_PER_SEC; }

template <class T>
std::vector<T> read_array(size_t count) {
  std::vector<T> array(count);
  if (fread(array.data(), sizeof(T), count, stdin) != count) abort();
  return array;
}

inline Matrix3d hat(const Vector3d& w) {
  Matrix3d W;
  W << 0, -w.z(), w.y(), w.z(), 0, -w.x(), -w.y(), w.x(), 0;
  return W;
}

// Ends a solve at the goal or at the deadline. Costs are sums of squares, which is twice what Ceres reports.
struct Finish : ceres::IterationCallback {
  double goal, deadline;
  double reached_at = -1;
  Finish(double goal, double deadline) : goal(goal), deadline(deadline) {}

  ceres::CallbackReturnType operator()(const ceres::IterationSummary& summary) override {
    if (summary.step_is_successful && 2 * summary.cost <= goal) reached_at = cpu_seconds();
    return reached_at >= 0 || cpu_seconds() > deadline ? ceres::SOLVER_TERMINATE_SUCCESSFULLY : ceres::SOLVER_CONTINUE;
  }
};

// The peak of resident memory, or 0 where the system does not tell.
inline long peak_bytes() {
  long kilobytes = 0;
  char line[200];
  FILE* status = fopen("/proc/self/status", "r");
  while (status && fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &kilobytes);
  return 1024 * kilobytes;
}

// Exits at once, since freeing a large problem takes long.
inline void report(double seconds, const ceres::Solver::Summary& summary) {
  printf("{\"seconds\": %.6f, \"cost\": %.17g, \"iterations\": %d, \"peak\": %ld}\n", seconds, 2 * summary.final_cost,
         int(summary.iterations.size()) - 1, peak_bytes());
  fflush(stdout);
  _Exit(0);
}
