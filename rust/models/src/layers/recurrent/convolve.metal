// One SIMD group convolves one query, key or head of values, for one row.
// Grid: 32 lanes, by GROUPS * (2 + GROUP_HEADS) vectors, by rows.

const int lane = thread_position_in_grid.x;
const int group = thread_position_in_grid.y / (2 + GROUP_HEADS);
const int slot = thread_position_in_grid.y % (2 + GROUP_HEADS);
const int row = thread_position_in_grid.z;
const int rows = channels_shape[0];

const bool is_value = slot >= 2;
const int width = is_value ? VALUE_WIDTH : KEY_WIDTH;
const int first = group * GROUP_CHANNELS +
    (is_value ? 2 * KEY_WIDTH + (slot - 2) * VALUE_WIDTH : slot * KEY_WIDTH);

constexpr int SHARE = ((KEY_WIDTH > VALUE_WIDTH ? KEY_WIDTH : VALUE_WIDTH) + 31) / 32;
float results[SHARE];
float squares = 0.0f;
for (int at = 0; at < SHARE; at++) {
  results[at] = 0.0f;
  if (at * 32 + lane < width) {
    const int channel = first + at * 32 + lane;
    float sum = filter_bias[channel];
    for (int tap = 0; tap < TAPS; tap++) {
      const int token = row + tap - (TAPS - 1);
      const float seen = token >= 0 ? float(channels[token * CHANNELS + channel])
                                    : float(history[(row + tap) * CHANNELS + channel]);
      sum += seen * weights[tap * CHANNELS + channel];
      if (row == rows - 1 && tap > 0) {
        next_history[(tap - 1) * CHANNELS + channel] = seen;
      }
    }
    results[at] = sum / (1.0f + metal::exp(-sum));
    squares += results[at] * results[at];
  }
}

float factor = 1.0f;
if (DELTA && !is_value) {
  const float squared_length = simd_sum(squares) + LENGTH_EPSILON;
  factor = metal::rsqrt(slot == 0 ? squared_length * KEY_WIDTH : squared_length);
}
for (int at = 0; at < SHARE; at++) {
  if (at * 32 + lane < width) {
    mixed[row * CHANNELS + first + at * 32 + lane] = results[at] * factor;
  }
}

// A head's decay and strength are found here once, rather than by every thread of the scan.
if (is_value && lane == 0) {
  const int head = group * GROUP_HEADS + slot - 2;
  const int at = row * HEADS + head;
  const float logit = float(steps[at]) + step_bias[head];
  float span = metal::max(logit, 0.0f) + log1p(metal::exp(-metal::abs(logit)));
  if (!DELTA) {
    span = metal::min(metal::max(span, SHORTEST_STEP), LONGEST_STEP);
  }
  paces[2 * at] = metal::exp(span * rates[head]);
  paces[2 * at + 1] = DELTA ? 1.0f / (1.0f + metal::exp(-float(strengths[at]))) : span;
}
