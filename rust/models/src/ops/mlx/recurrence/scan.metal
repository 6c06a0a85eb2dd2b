// A team of neighbouring lanes holds one value's row of a head's matrix in registers, and takes
// it through all of a sequence's tokens. It stores the row on the way, after those that settle.
// Grid: WIDTH * TEAM threads, rounded up to whole SIMD groups, by 1, by sequences.

constexpr int SHARE = KEY_HEAD_DIM / TEAM;
const int member = thread_position_in_grid.x % TEAM;
const int team = thread_position_in_grid.x / TEAM;
// Teams past the end repeat the last row, so that every lane takes part in every shuffle.
const int value = team < WIDTH ? team : WIDTH - 1;
const int head = value / VALUE_HEAD_DIM;
const int group_start = value / GROUP_WIDTH * GROUP_CHANNELS;
const int first_entry = (sequence * WIDTH + value) * KEY_HEAD_DIM + member * SHARE;

float entries[SHARE];
for (int at = 0; at < SHARE; at++) {
  entries[at] = ssm_state[first_entry + at];
}

for (int token = 0; token <= tokens; token++) {
  if (token == settling && team < WIDTH) {
    for (int at = 0; at < SHARE; at++) {
      next_ssm_state[first_entry + at] = entries[at];
    }
  }
  if (token == tokens) {
    break;
  }
  const int row = first_token + token;
  const int start = row * CHANNELS + group_start;
  const int query = start + member * SHARE;
  const float given = conv_out[start + 2 * KEY_HEAD_DIM + value % GROUP_WIDTH];
  const int first_decay = (row * HEADS + head) * (HEAD_DECAYS + 1);
  const float decay = decay_and_beta[first_decay];

  float key[SHARE];
  float kv_mem = 0.0f;
  for (int at = 0; at < SHARE; at++) {
    key[at] = conv_out[query + KEY_HEAD_DIM + at];
    entries[at] *= KIMI ? decay_and_beta[first_decay + member * SHARE + at] : decay;
    if (DELTA) {
      kv_mem += entries[at] * key[at];
    }
  }
  for (int distance = 1; DELTA && distance < TEAM; distance *= 2) {
    kv_mem += simd_shuffle_xor(kv_mem, ushort(distance));
  }

  const float written = (given - kv_mem) * decay_and_beta[first_decay + HEAD_DECAYS];
  float sum = 0.0f;
  for (int at = 0; at < SHARE; at++) {
    entries[at] += written * key[at];
    sum += entries[at] * conv_out[query + at];
  }
  for (int distance = 1; distance < TEAM; distance *= 2) {
    sum += simd_shuffle_xor(sum, ushort(distance));
  }
  if (member == 0 && team < WIDTH && token >= replayed) {
    readings[(first_row + token - replayed) * WIDTH + value] = DELTA ? sum : sum + D[head] * given;
  }
}
