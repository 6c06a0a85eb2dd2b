// Precedes the kernels that take one sequence for each step along the grid's third axis.
// Its tokens are the `replayed` ones, which an earlier step left unsettled, and then its rows.

const int sequence = thread_position_in_grid.z;
const int tokens = table[sequence * TABLE_WIDTH];
const int replayed = table[sequence * TABLE_WIDTH + 1];
// So many of its first tokens go into the next state.
const int settling = table[sequence * TABLE_WIDTH + 2];
// Where it starts among the step's rows, and among all sequences' tokens.
const int first_row = table[sequence * TABLE_WIDTH + 3];
const int first_token = table[sequence * TABLE_WIDTH + 4];
// Where it starts in `unsettled`, and in `next_unsettled`.
const int first_held = table[sequence * TABLE_WIDTH + 5];
const int first_kept = table[sequence * TABLE_WIDTH + 6];

