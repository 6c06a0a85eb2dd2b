// Preloaded into a process, this prints a line of JSON for each graph that MLX is asked to queue
// or to wait for. It sees exo and mlx-lm alike, and neither needs a hook for it.

#include <dlfcn.h>
#include <time.h>

#include <cstdio>
#include <string>
#include <unordered_set>

#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace {

using mlx::core::array;
using Evaluate = void (*)(std::vector<array>);

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

struct Graph {
  std::unordered_set<std::uintptr_t> primitives;
  std::string names;
  // Each write to part of an array, with the buffer that it should reuse. Holding the input
  // itself would force the copy that is being looked for.
  std::vector<std::pair<array, const void*>> updates;
  // Of the quantised product nearest to the outputs, which is the one that gives the logits.
  size_t rows = 0;

  void visit(const array& node) {
    if (node.status() != array::Status::unscheduled || !node.has_primitive() ||
        !primitives.insert(node.primitive_id()).second) {
      return;
    }
    std::string name = node.primitive().name();
    names += name + " ";
    if (name == "QuantizedMatmul" && rows == 0) {
      rows = node.size() / node.shape(-1);
    }
    // Keys and values have four axes, unlike what sampling writes to.
    if ((name == "SliceUpdate" || name == "Scatter") && node.ndim() == 4) {
      auto& target = node.inputs()[0];
      updates.emplace_back(node, target.data_shared_ptr() ? target.buffer().ptr() : nullptr);
    }
    for (auto& input : node.inputs()) {
      visit(input);
    }
  }
};

void report(const char* call, const char* symbol, std::vector<array> outputs) {
  thread_local double own_seconds = 0;
  double entered = thread_seconds(), host_seconds = entered - own_seconds;
  Graph graph;
  for (auto& output : outputs) {
    graph.visit(output);
  }
  auto id = outputs.empty() ? 0 : outputs[0].id();
  auto original = reinterpret_cast<Evaluate>(dlsym(RTLD_NEXT, symbol));
  own_seconds += thread_seconds() - entered;

  original(std::move(outputs));

  entered = thread_seconds();
  int copies = 0;
  for (auto& [update, buffer] : graph.updates) {
    copies += update.buffer().ptr() != buffer;
  }
  std::printf(
      R"({"call": "%s", "output": %zu, "primitives": "%s", "updates": %zu, "copies": %d, )"
      R"("rows": %zu, "host_seconds": %.9f})" "\n",
      call, id, graph.names.c_str(), graph.updates.size(), copies, graph.rows, host_seconds);
  std::fflush(stdout);
  graph = {};
  own_seconds += thread_seconds() - entered;
}

} // namespace

void mlx::core::async_eval(std::vector<array> outputs) {
  report("queue", "_ZN3mlx4core10async_evalESt6vectorINS0_5arrayESaIS2_EE", std::move(outputs));
}

void mlx::core::eval(std::vector<array> outputs) {
  report("wait", "_ZN3mlx4core4evalESt6vectorINS0_5arrayESaIS2_EE", std::move(outputs));
}
