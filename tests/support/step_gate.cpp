// Preloaded into a runner, this logs when it builds, queues and waits for graphs. While the file
// that STEP_GATE names exists, no wait returns, as if the device were still computing. A number in
// that file delays this until the process has built so many norms. Each wait also takes
// STEP_GATE_MICROSECONDS longer, if that is set.

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "mlx/fast.h"
#include "mlx/transforms.h"

namespace mx = mlx::core;

namespace {

long num_norms = 0;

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

bool is_gate_closed() {
  std::ifstream gate(std::getenv("STEP_GATE"));
  long first_norm = 0;
  gate >> first_norm;
  return gate.is_open() && num_norms >= first_norm;
}

} // namespace

// Every layer that MLX's operations compute has two norms.
mx::array mx::fast::rms_norm(
    const array& input, const std::optional<array>& weight, float eps, StreamOrDevice stream) {
  ++num_norms;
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
  // A plan that only frees caches waits for nothing, and may come after its reply has ended.
  if (outputs.empty()) {
    return;
  }
  report("wait", outputs);
  while (is_gate_closed()) {
    usleep(1000);
  }
  if (auto delay = std::getenv("STEP_GATE_MICROSECONDS"); delay) {
    usleep(std::atoi(delay));
  }
  original<void(std::vector<array>)>(&eval)(std::move(outputs));
}
