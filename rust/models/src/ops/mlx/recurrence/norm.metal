// One SIMD group gates and normalises NORM_WIDTH values of one row.
// Grid: 32 lanes, by WIDTH / NORM_WIDTH, by rows.

const int lane = thread_position_in_grid.x;
const int first = thread_position_in_grid.y * NORM_WIDTH;
const int start = thread_position_in_grid.z * WIDTH + first;

constexpr int SHARE = (NORM_WIDTH + 31) / 32;
float gated[SHARE];
float squares = 0.0f;
for (int at = 0; at < SHARE; at++) {
  gated[at] = 0.0f;
  if (at * 32 + lane < NORM_WIDTH) {
    const float reading = readings[start + at * 32 + lane];
    const float gate = float(gates[start + at * 32 + lane]);
    gated[at] = reading * (KIMI ? 1.0f : gate) / (1.0f + metal::exp(-gate));
    squares += DELTA ? reading * reading : gated[at] * gated[at];
  }
}

const float factor = metal::rsqrt(simd_sum(squares) / NORM_WIDTH + EPSILON);
for (int at = 0; at < SHARE; at++) {
  if (at * 32 + lane < NORM_WIDTH) {
    const float result = gated[at] * factor * weights[first + at * 32 + lane];
    output[start + at * 32 + lane] = static_cast<Activation>(result);
  }
}
