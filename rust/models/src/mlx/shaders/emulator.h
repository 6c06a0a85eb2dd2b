// Just enough of Metal for a C++ compiler to run our kernels on the CPU.

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

typedef unsigned short ushort;

namespace metal {
using std::abs;
using std::exp;
inline float max(float a, float b) { return std::fmax(a, b); }
inline float min(float a, float b) { return std::fmin(a, b); }
inline float rsqrt(float a) { return 1.0f / std::sqrt(a); }
} // namespace metal

// Buffers hold floats whatever their type; the test rounds outputs to it.
typedef float bfloat16_t;
typedef float half;

// Everything about a launch arrives on the standard input, as floats.
inline float next_number() {
  float number;
  if (fread(&number, sizeof number, 1, stdin) != 1) abort();
  return number;
}

struct Buffer : std::vector<float> {
  int shape[2];
  explicit Buffer(bool is_input) {
    for (int& size : shape) size = next_number();
    for (int at = 0; at < shape[0] * shape[1]; at++) push_back(is_input ? next_number() : NAN);
  }
  float& operator[](int index) { return at(index); }
  void write() { fwrite(data(), sizeof(float), size(), stdout); }
};

struct { unsigned x, y, z; } thread_position_in_grid;

// Lanes run one after another, and read what the others offered on the previous pass. Each pass
// settles one more exchange, and a kernel never reads its outputs, so the last pass is right.
std::vector<float> offered[32], previous[32];

inline float peer(unsigned lane) {
  size_t exchange = offered[thread_position_in_grid.x % 32].size() - 1;
  return exchange < previous[lane].size() ? previous[lane][exchange] : 0.0f;
}

inline float simd_shuffle_xor(float value, ushort mask) {
  offered[thread_position_in_grid.x % 32].push_back(value);
  return peer((thread_position_in_grid.x % 32) ^ mask);
}

inline float simd_sum(float value) {
  offered[thread_position_in_grid.x % 32].push_back(value);
  float sum = 0.0f;
  for (unsigned lane = 0; lane < 32; lane++) sum += peer(lane);
  return sum;
}

inline void dispatch(void (*body)()) {
  unsigned width = next_number(), height = next_number(), depth = next_number();
  for (unsigned group = 0; group < width / 32 * height * depth; group++) {
    unsigned first = group % (width / 32) * 32, rest = group / (width / 32);
    for (size_t pass = 0; pass == 0 || pass <= previous[0].size(); pass++) {
      for (unsigned lane = 0; lane < 32; lane++) {
        thread_position_in_grid = {first + lane, rest % height, rest / height};
        offered[lane].clear();
        body();
      }
      for (unsigned lane = 0; lane < 32; lane++) previous[lane].swap(offered[lane]);
    }
  }
}
