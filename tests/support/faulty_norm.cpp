// Preloaded into a process, this replaces MLX's RMSNorm with one that has a fault in float16 alone,
// as one variant of a GPU's kernel might. The variable FAULT says which.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>

#include "mlx/fast.h"
#include "mlx/ops.h"

using namespace mlx::core;

array fast::rms_norm(const array& x, const std::optional<array>& weight, float eps, StreamOrDevice s) {
  std::string fault = x.dtype() == float16 ? std::getenv("FAULT") : "";
  if (fault == "crash") {
    std::raise(SIGSEGV);
  }
  while (fault == "hang") {
    pause();
  }
  auto wide = astype(x, float32, s);
  auto mean_square = mean(square(wide, s), -1, true, s);
  auto normed = astype(multiply(wide, rsqrt(add(mean_square, array(eps), s), s), s), x.dtype(), s);
  return weight && fault != "no weight" ? multiply(normed, *weight, s) : normed;
}
