// What mlx-c needs before its own sources to compile with any C++20 compiler, on any CPU.
#pragma once

#include <sstream>
#include <string>
#include <string_view>
#include <version>

#include "mlx/mlx.h"

// mlx-c has half types only on ARM. MLX's own exist everywhere, and pass by pointer alike.
#define MLX_HALF_H
#define HAS_FLOAT16
#define HAS_BFLOAT16
using mlx::core::bfloat16_t;
using mlx::core::float16_t;

// mlx-c formats a few error texts with std::format, which g++ 12 lacks.
#ifdef __cpp_lib_format
#include <format>
#else
namespace std {
template <typename... Values>
string exo_format(string_view pattern, const Values&... values) {
  ostringstream text;
  auto fill = [&](const auto& value) {
    size_t hole = pattern.find("{}");
    text << pattern.substr(0, hole) << value;
    pattern.remove_prefix(hole + 2);
  };
  (fill(values), ...);
  text << pattern;
  return text.str();
}
} // namespace std
#define format(...) exo_format(__VA_ARGS__)
#endif
