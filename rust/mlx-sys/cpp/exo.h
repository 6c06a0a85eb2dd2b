// Our additions to MLX's C API. One that can fail returns 0, or reports through MLX's error handler.
#pragma once

#include "mlx/c/array.h"
#include "mlx/c/stream.h"

#ifdef __cplusplus
extern "C" {
#endif

// A function that is run once its row-major inputs are ready.
typedef struct exo_kernel {
  void (*run)(void* payload, const void* const* inputs, void* const* outputs);
  // Called once, when no graph refers to the kernel any more.
  void (*drop)(void* payload);
  void* payload;
} exo_kernel;

// Adds a node to the graph. Its outputs are float32 matrices, with two entries of `shapes` each.
int exo_kernel_node(
    mlx_array* outputs,
    const int* shapes,
    size_t output_count,
    const mlx_array* inputs,
    size_t input_count,
    exo_kernel kernel,
    mlx_stream stream);

// Runs the kernels that `arrays` depend on, on this thread, and has MLX compute what they take.
// MLX's `eval` would run them on its stream, while this thread took a core from them every
// few nodes, to allocate outputs fifty nodes ahead.
int exo_run_kernels(const mlx_array* arrays, size_t count);

// An array whose bytes the caller fills in through `data`, which saves a copy when loading.
int exo_array_uninitialized(
    mlx_array* result,
    void** data,
    const int* shape,
    size_t rank,
    mlx_dtype dtype);

// Whether `array` is the result of one fused attention kernel, rather than of plain operations.
bool exo_is_fused_attention(mlx_array array);

#ifdef __cplusplus
}
#endif
