// A team of neighbouring lanes holds one value's row of a head's matrix in registers, and takes
// it through all of the sequence's tokens.
// Grid: WIDTH * TEAM threads, rounded up to whole SIMD groups.

constexpr int SHARE = KEY_HEAD_DIM / TEAM;
const int member = thread_position_in_grid.x % TEAM;
const int team = thread_position_in_grid.x / TEAM;
// Teams past the end repeat the last row, so that every lane takes part in every shuffle.
const int value = team < WIDTH ? team : WIDTH - 1;
const int head = value / VALUE_HEAD_DIM;
const int group_start = value / GROUP_WIDTH * GROUP_CHANNELS;
const int rows = conv_out_shape[0];

float entries[SHARE];
for (int at = 0; at < SHARE; at++) {
  entries[at] = ssm_state[value * KEY_HEAD_DIM + member * SHARE + at];
}

for (int row = 0; row < rows; row++) {
  const int start = row * CHANNELS + group_start;
  const int query = start + member * SHARE;
  const float given = conv_out[start + 2 * KEY_HEAD_DIM + value % GROUP_WIDTH];
  const float decay = decay_and_beta[2 * (row * HEADS + head)];

  float key[SHARE];
  float kv_mem = 0.0f;
  for (int at = 0; at < SHARE; at++) {
    key[at] = conv_out[query + KEY_HEAD_DIM + at];
    entries[at] *= decay;
    if (DELTA) {
      kv_mem += entries[at] * key[at];
    }
  }
  for (int distance = 1; DELTA && distance < TEAM; distance *= 2) {
    kv_mem += simd_shuffle_xor(kv_mem, ushort(distance));
  }

  const float written = (given - kv_mem) * decay_and_beta[2 * (row * HEADS + head) + 1];
  float sum = 0.0f;
  for (int at = 0; at < SHARE; at++) {
    entries[at] += written * key[at];
    sum += entries[at] * conv_out[query + at];
  }
  for (int distance = 1; distance < TEAM; distance *= 2) {
    sum += simd_shuffle_xor(sum, ushort(distance));
  }
  if (member == 0 && team < WIDTH) {
    readings[row * WIDTH + value] = DELTA ? sum : sum + D[head] * given;
  }
}

for (int at = 0; at < SHARE && team < WIDTH; at++) {
  next_ssm_state[value * KEY_HEAD_DIM + member * SHARE + at] = entries[at];
}
