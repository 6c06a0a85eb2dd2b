// One SIMD group convolves one query, key or head of values, for one row.
// Grid: 32 lanes, by GROUPS * (2 + GROUP_HEADS) vectors, by rows.

const int lane = thread_position_in_grid.x;
const int group = thread_position_in_grid.y / (2 + GROUP_HEADS);
const int slot = thread_position_in_grid.y % (2 + GROUP_HEADS);
const int row = thread_position_in_grid.z;
const int rows = channels_shape[0];

const bool is_value = slot >= 2;
const int width = is_value ? VALUE_HEAD_DIM : KEY_HEAD_DIM;
const int first = group * GROUP_CHANNELS +
    (is_value ? 2 * KEY_HEAD_DIM + (slot - 2) * VALUE_HEAD_DIM : slot * KEY_HEAD_DIM);

constexpr int SHARE = ((KEY_HEAD_DIM > VALUE_HEAD_DIM ? KEY_HEAD_DIM : VALUE_HEAD_DIM) + 31) / 32;
float results[SHARE];
float squares = 0.0f;
for (int at = 0; at < SHARE; at++) {
  results[at] = 0.0f;
  if (at * 32 + lane < width) {
    const int channel = first + at * 32 + lane;
    float sum = conv_bias[channel];
    for (int tap = 0; tap < CONV_KERNEL; tap++) {
      const int token = row + tap - (CONV_KERNEL - 1);
      const float seen = token >= 0 ? float(channels[token * CHANNELS + channel])
                                    : float(conv_state[(row + tap) * CHANNELS + channel]);
      sum += seen * weights[tap * CHANNELS + channel];
      if (row == rows - 1 && tap > 0) {
        next_conv_state[(tap - 1) * CHANNELS + channel] = seen;
      }
    }
    results[at] = sum / (1.0f + metal::exp(-sum));
    squares += results[at] * results[at];
  }
}

float factor = 1.0f;
if (DELTA && !is_value) {
  const float squared_length = simd_sum(squares) + L2_NORM_EPSILON;
  factor = metal::rsqrt(slot == 0 ? squared_length * KEY_HEAD_DIM : squared_length);
}
for (int at = 0; at < SHARE; at++) {
  if (at * 32 + lane < width) {
    conv_out[row * CHANNELS + first + at * 32 + lane] = results[at] * factor;
  }
}

// A head's decay and beta are found here once, rather than by every thread of the scan.
if (is_value && lane == 0) {
  const int head = group * GROUP_HEADS + slot - 2;
  const int at = row * HEADS + head;
  const float logit = float(dt[at]) + dt_bias[head];
  float dt_now = metal::max(logit, 0.0f) + log1p(metal::exp(-metal::abs(logit)));
  if (!DELTA) {
    dt_now = metal::min(metal::max(dt_now, DT_MIN), DT_MAX);
  }
  decay_and_beta[2 * at] = metal::exp(dt_now * A[head]);
  decay_and_beta[2 * at + 1] = DELTA ? 1.0f / (1.0f + metal::exp(-float(beta[at]))) : dt_now;
}
