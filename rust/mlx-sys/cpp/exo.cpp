#include "exo.h"

#include <atomic>
#include <unordered_set>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/c/error.h"
#include "mlx/c/private/mlx.h"
#include "mlx/primitives.h"
#include "mlx/transforms.h"

namespace exo {

namespace mx = mlx::core;

// MLX's own buffers start 8 bytes past a multiple of 16, so every vector would span two lines.
constexpr size_t CACHE_LINE = 64;

void allocate_aligned(mx::array& output) {
  auto buffer = mx::allocator::malloc(output.nbytes() + CACHE_LINE);
  if (!buffer.ptr()) {
    throw std::runtime_error("out of memory for " + std::to_string(output.nbytes()) + " bytes");
  }
  auto offset = -reinterpret_cast<uintptr_t>(buffer.raw_ptr()) % CACHE_LINE;
  bool is_vector = output.shape(0) <= 1 || output.shape(1) <= 1;
  mx::array::Flags flags{.contiguous = true, .row_contiguous = true, .col_contiguous = is_vector};
  output.set_data(buffer, output.size(), output.strides(), flags, offset);
}

class Kernel : public mx::Primitive {
 public:
  // Otherwise no graph needs searching, as on a GPU.
  static inline std::atomic<bool> has_been_used = false;
  // On MLX's streams.
  static inline std::atomic<int> num_queued = 0;

  Kernel(mx::Stream stream, exo_kernel kernel)
      : Primitive(stream), run_(kernel.run), payload_(kernel.payload, kernel.drop) {
    has_been_used = true;
  }

  // Allocates the outputs, and gives the call that fills them.
  auto bind(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) const {
    std::vector<const void*> from;
    for (auto& input : inputs) {
      from.push_back(input.size() ? input.data<void>() : nullptr);
    }
    std::vector<void*> to;
    for (auto& output : outputs) {
      allocate_aligned(output);
      to.push_back(output.data<void>());
    }
    return [run = run_, payload = payload_, from = std::move(from), to = std::move(to)] {
      run(payload.get(), from.data(), to.data());
    };
  }

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    auto call = bind(inputs, outputs);
    num_queued++;
    // MLX keeps the buffers alive until the stream has run this task.
    mx::cpu::get_command_encoder(stream()).dispatch([call = std::move(call)] {
      call();
      num_queued--;
    });
  }

  void eval_gpu(const std::vector<mx::array>&, std::vector<mx::array>&) override {
    throw std::runtime_error("exo's kernels run on the CPU only");
  }

  const char* name() const override {
    return "ExoKernel";
  }

 private:
  decltype(exo_kernel::run) run_;
  std::shared_ptr<void> payload_;
};

bool is_unscheduled(const mx::array& array) {
  return array.status() == mx::array::Status::unscheduled;
}

// Unset unless a kernel has yet to compute `array`.
Kernel* pending_kernel(const mx::array& array) {
  bool is_pending = is_unscheduled(array) && array.has_primitive();
  return is_pending ? dynamic_cast<Kernel*>(&array.primitive()) : nullptr;
}

// Does on this thread what MLX's `eval` does for one node. Its inputs have no pending kernels.
void run_here(mx::array& node, Kernel& kernel) {
  mx::eval(node.inputs());
  // An earlier graph's kernels may still be writing to the same caches.
  if (Kernel::num_queued > 0) {
    mx::synchronize(kernel.stream());
  }
  auto outputs = node.outputs();
  kernel.bind(node.inputs(), outputs)();
  for (auto& output : outputs) {
    output.set_status(mx::array::Status::available);
  }
  // Frees the inputs that nothing else needs.
  node.detach();
}

// Depth first, without recursion, since a graph is as deep as its model.
void run_kernels(std::vector<mx::array> roots) {
  struct Visit {
    // In `roots`, or in the inputs of the visit before, which is not detached until this is over.
    mx::array* node;
    size_t next_input = 0;
  };
  std::vector<Visit> path;
  // MLX's own nodes stay unscheduled until a kernel needs them.
  std::unordered_set<std::uintptr_t> visited;
  auto enter = [&](mx::array& node) {
    if (pending_kernel(node) || (is_unscheduled(node) && visited.insert(node.id()).second)) {
      path.push_back({&node});
    }
  };
  for (auto& root : roots) {
    enter(root);
    while (!path.empty()) {
      auto& [node, next_input] = path.back();
      if (next_input < node->inputs().size()) {
        enter(node->inputs()[next_input++]);
        continue;
      }
      if (auto kernel = pending_kernel(*node)) {
        run_here(*node, *kernel);
      }
      path.pop_back();
    }
  }
}

// Adds a copying node only where the layout is not already known to be right.
mx::array row_major(const mx::array& input, mx::Stream stream) {
  bool known = is_unscheduled(input) ? !!pending_kernel(input) : input.flags().row_contiguous;
  return known ? input : mx::contiguous(input, false, stream);
}

} // namespace exo

extern "C" int exo_kernel_node(
    mlx_array* outputs,
    const int* shapes,
    size_t output_count,
    const mlx_array* inputs,
    size_t input_count,
    exo_kernel kernel,
    mlx_stream stream) {
  namespace mx = mlx::core;
  try {
    auto primitive = std::make_shared<exo::Kernel>(mlx_stream_get_(stream), kernel);
    std::vector<mx::array> operands;
    for (size_t i = 0; i < input_count; i++) {
      operands.push_back(exo::row_major(mlx_array_get_(inputs[i]), primitive->stream()));
    }
    std::vector<mx::Shape> matrices;
    for (size_t i = 0; i < output_count; i++) {
      matrices.push_back({shapes[2 * i], shapes[2 * i + 1]});
    }
    std::vector<mx::Dtype> dtypes(output_count, mx::float32);
    auto results = mx::array::make_arrays(std::move(matrices), dtypes, primitive, operands);
    for (size_t i = 0; i < output_count; i++) {
      outputs[i] = mlx_array_new_(results[i]);
    }
  } catch (std::exception& error) {
    mlx_error("%s", error.what());
    return 1;
  }
  return 0;
}

extern "C" int exo_run_kernels(const mlx_array* arrays, size_t count) {
  if (!exo::Kernel::has_been_used) {
    return 0;
  }
  try {
    std::vector<mlx::core::array> roots;
    for (size_t i = 0; i < count; i++) {
      roots.push_back(mlx_array_get_(arrays[i]));
    }
    exo::run_kernels(std::move(roots));
  } catch (std::exception& error) {
    mlx_error("%s", error.what());
    return 1;
  }
  return 0;
}

extern "C" int exo_array_uninitialized(
    mlx_array* result,
    void** data,
    const int* shape,
    size_t rank,
    mlx_dtype dtype) {
  namespace mx = mlx::core;
  try {
    auto type = mlx_dtype_to_cpp(dtype);
    size_t bytes = type.size();
    for (size_t axis = 0; axis < rank; axis++) {
      bytes *= shape[axis];
    }
    auto buffer = mx::allocator::malloc(bytes);
    if (bytes && !buffer.ptr()) {
      throw std::runtime_error("out of memory for " + std::to_string(bytes) + " bytes");
    }
    mx::array array(buffer, mx::Shape(shape, shape + rank), type);
    *data = bytes ? array.data<void>() : nullptr;
    *result = mlx_array_new_(std::move(array));
  } catch (std::exception& error) {
    mlx_error("%s", error.what());
    return 1;
  }
  return 0;
}

extern "C" bool exo_is_fused_attention(mlx_array array) {
  auto& result = mlx_array_get_(array);
  return result.has_primitive() &&
      std::string_view(result.primitive().name()) == "ScaledDotProductAttention";
}
