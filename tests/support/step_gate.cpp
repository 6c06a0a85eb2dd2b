// Preloaded into a runner, this logs when it builds, queues and waits for graphs. While the file
// that STEP_GATE names exists, no wait returns, as if the device were still computing. Each also
// takes STEP_GATE_MICROSECONDS longer, if that is set.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "mlx/fast.h"
#include "mlx/transforms.h"

namespace mx = mlx::core;

namespace {

// MLX's function of the same name.
template <typename Function>
Function* original(Function* own) {
  Dl_info info;
  dladdr(reinterpret_cast<void*>(own), &info);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, info.dli_sname));
}

void report(const char* event, const std::vector<mx::array>& arrays = {}) {
  std::fprintf(stderr, "step_gate %s %zu\n", event, arrays.empty() ? 0 : arrays[0].id());
}

} // namespace

// Every layer that MLX's operations compute has two norms.
mx::array mx::fast::rms_norm(
    const array& input, const std::optional<array>& weight, float eps, StreamOrDevice stream) {
  report("norm");
  return original(&rms_norm)(input, weight, eps, stream);
}

// Every node of exo's kernels is made by this.
std::vector<mx::array> mx::array::make_arrays(
    std::vector<Shape> shapes,
    const std::vector<Dtype>& dtypes,
    const std::shared_ptr<Primitive>& primitive,
    const std::vector<array>& inputs) {
  report("node");
  return original(&make_arrays)(std::move(shapes), dtypes, primitive, inputs);
}

void mx::async_eval(std::vector<array> outputs) {
  report("queue", outputs);
  original<void(std::vector<array>)>(&async_eval)(std::move(outputs));
}

void mx::eval(std::vector<array> outputs) {
  report("wait", outputs);
  while (!outputs.empty() && access(std::getenv("STEP_GATE"), F_OK) == 0) {
    usleep(1000);
  }
  if (auto delay = std::getenv("STEP_GATE_MICROSECONDS"); delay && !outputs.empty()) {
    usleep(std::atoi(delay));
  }
  original<void(std::vector<array>)>(&eval)(std::move(outputs));
}
