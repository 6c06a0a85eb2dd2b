// One thread turns one row's logits into its mixing matrix.
// Grid: rows, rounded up to whole SIMD groups.

const int row = thread_position_in_grid.x;
if (row >= logits_shape[0]) {
  return;
}

float entries[STREAMS * STREAMS];
for (int from = 0; from < STREAMS; from++) {
  const int first = (row * STREAMS + from) * STREAMS;
  float largest = logits[first];
  for (int to = 1; to < STREAMS; to++) {
    largest = metal::max(largest, logits[first + to]);
  }
  float total = 0.0f;
  for (int to = 0; to < STREAMS; to++) {
    entries[from * STREAMS + to] = metal::exp(logits[first + to] - largest);
    total += entries[from * STREAMS + to];
  }
  for (int to = 0; to < STREAMS; to++) {
    entries[from * STREAMS + to] = entries[from * STREAMS + to] / total + FLOOR;
  }
}

for (int pass = 0; pass < PASSES; pass++) {
  const int along = pass % 2 == 0 ? STREAMS : 1;
  const int across = pass % 2 == 0 ? 1 : STREAMS;
  for (int line = 0; line < STREAMS; line++) {
    float total = FLOOR;
    for (int at = 0; at < STREAMS; at++) {
      total += entries[line * across + at * along];
    }
    for (int at = 0; at < STREAMS; at++) {
      entries[line * across + at * along] /= total;
    }
  }
}

for (int at = 0; at < STREAMS * STREAMS; at++) {
  mixing[row * STREAMS * STREAMS + at] = entries[at];
}
