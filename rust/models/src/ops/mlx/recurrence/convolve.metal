// One SIMD group convolves one query, key or head of values, for one token.
// Grid: 32 lanes for each token of the longest sequence, by GROUPS * (2 + GROUP_HEADS) vectors,
// by sequences.

const int lane = thread_position_in_grid.x % 32;
const int token = thread_position_in_grid.x / 32;
const int group = thread_position_in_grid.y / (2 + GROUP_HEADS);
const int slot = thread_position_in_grid.y % (2 + GROUP_HEADS);
if (token >= tokens) {
  return;
}
const int window = sequence * (CONV_KERNEL - 1);
const int kept = (first_kept + token - settling) * UNSETTLED_WIDTH;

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
      const int earlier = token + tap - (CONV_KERNEL - 1);
      float seen;
      if (earlier < 0) {
        seen = conv_state[(window + token + tap) * CHANNELS + channel];
      } else if (earlier < replayed) {
        seen = float(unsettled[(first_held + earlier) * UNSETTLED_WIDTH + channel]);
      } else {
        seen = float(channels[(first_row + earlier - replayed) * CHANNELS + channel]);
      }
      sum += seen * weights[tap * CHANNELS + channel];
      if (token == settling - 1 && tap > 0) {
        next_conv_state[(window + tap - 1) * CHANNELS + channel] = seen;
      }
      if (token == 0 && settling == 0 && earlier < 0) {
        next_conv_state[(window + tap) * CHANNELS + channel] = seen;
      }
      if (token >= settling && earlier == token) {
        next_unsettled[kept + channel] = static_cast<Activation>(seen);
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
    conv_out[(first_token + token) * CHANNELS + first + at * 32 + lane] = results[at] * factor;
  }
}

// A head's decays and beta are found here once, rather than by every thread of the scan.
if (!is_value) {
  return;
}
const int head = group * GROUP_HEADS + slot - 2;
const int first_decay = ((first_token + token) * HEADS + head) * (HEAD_DECAYS + 1);
const int held = (first_held + token) * UNSETTLED_WIDTH + CHANNELS;
const int row = first_row + token - replayed;
float dt_now = 0.0f;
for (int at = lane; at < HEAD_DECAYS; at += 32) {
  const int column = head * HEAD_DECAYS + at;
  const float dt_given =
      token < replayed ? float(unsettled[held + column]) : float(dt[row * DECAYS + column]);
  if (token >= settling) {
    next_unsettled[kept + CHANNELS + column] = static_cast<Activation>(dt_given);
  }
  const float logit = dt_given + dt_bias[column];
  dt_now = metal::max(logit, 0.0f) + log1p(metal::exp(-metal::abs(logit)));
  if (!DELTA) {
    dt_now = metal::min(metal::max(dt_now, DT_MIN), DT_MAX);
  }
  const float log_decay =
      BOUNDED ? LOWER_BOUND / (1.0f + metal::exp(logit * A[column])) : dt_now * A[column];
  decay_and_beta[first_decay + at] = metal::exp(log_decay);
}
if (lane == 0) {
  const float beta_given =
      token < replayed ? float(unsettled[held + DECAYS + head]) : float(beta[row * HEADS + head]);
  if (token >= settling) {
    next_unsettled[kept + CHANNELS + DECAYS + head] = static_cast<Activation>(beta_given);
  }
  decay_and_beta[first_decay + HEAD_DECAYS] =
      DELTA ? 1.0f / (1.0f + metal::exp(-beta_given)) : dt_now;
}
