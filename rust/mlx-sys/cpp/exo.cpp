#include "exo.h"

#include "mlx/backend/cpu/encoder.h"
#include "mlx/c/error.h"
#include "mlx/c/private/mlx.h"
#include "mlx/primitives.h"

namespace exo {

namespace mx = mlx::core;

class Kernel : public mx::Primitive {
 public:
  Kernel(mx::Stream stream, exo_kernel kernel)
      : Primitive(stream), run_(kernel.run), payload_(kernel.payload, kernel.drop) {}

  void eval_cpu(const std::vector<mx::array>& inputs, std::vector<mx::array>& outputs) override {
    std::vector<const void*> from;
    for (auto& input : inputs) {
      from.push_back(input.size() ? input.data<void>() : nullptr);
    }
    std::vector<void*> to;
    for (auto& output : outputs) {
      output.set_data(mx::allocator::malloc(output.nbytes()));
      to.push_back(output.data<void>());
    }
    // MLX keeps the buffers alive until the stream has run this task.
    mx::cpu::get_command_encoder(stream()).dispatch(
        [run = run_, payload = payload_, from = std::move(from), to = std::move(to)] {
          run(payload.get(), from.data(), to.data());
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

// Adds a copying node only where the layout is not already known to be right.
mx::array row_major(const mx::array& input, mx::Stream stream) {
  bool known = input.status() == mx::array::Status::unscheduled
      ? input.has_primitive() && dynamic_cast<Kernel*>(&input.primitive())
      : input.flags().row_contiguous;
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
