//! Each kind of step that the scheduler makes, for a long sequence and a short one.

use std::ops::Range;

/// Of the sequence that runs beside the long one.
pub(crate) const SHORT_TOKENS: usize = 20;
/// How many tokens of each sequence follow its prompt.
const REPLY_TOKENS: [usize; 2] = [12, 7];

/// What one sequence has in a step. Its cache first drops whatever it holds from there on.
#[derive(Clone)]
pub(crate) struct Rows {
    pub(crate) positions: Range<usize>,
    pub(crate) settled: usize,
    /// From this position on they are wrong draft tokens, which a later step takes back.
    pub(crate) first_wrong: usize,
}

impl Rows {
    fn settled(positions: Range<usize>) -> Self {
        Self { settled: positions.end, first_wrong: positions.end, positions }
    }

    fn after(self, tokens: usize) -> Self {
        let Self { positions, settled, first_wrong } = self;
        Self {
            positions: tokens + positions.start..tokens + positions.end,
            settled: tokens + settled,
            first_wrong: tokens + first_wrong,
        }
    }

    /// The positions whose results can be compared, which are the first.
    pub(crate) fn right(&self) -> Range<usize> {
        self.positions.start..self.first_wrong.max(self.positions.start)
    }
}

pub(crate) struct Phase {
    pub(crate) name: &'static str,
    pub(crate) rows: [Rows; 2],
}

impl Phase {
    fn settled(name: &'static str, positions: [Range<usize>; 2]) -> Self {
        Self { name, rows: positions.map(Rows::settled) }
    }
}

/// Each sequence alone and in one step, as the reference computes it.
pub(crate) fn whole(long: usize) -> Vec<Phase> {
    vec![Phase::settled("long", [0..long, 0..0]), Phase::settled("short", [0..0, 0..SHORT_TOKENS])]
}

pub(crate) fn of_encoder(long: usize) -> Vec<Phase> {
    vec![Phase::settled("a batch", [0..long, 0..SHORT_TOKENS])]
}

pub(crate) fn of_decoder(long: usize) -> Vec<Phase> {
    let (prompt, short) = (long - REPLY_TOKENS[0], SHORT_TOKENS - REPLY_TOKENS[1]);
    let mut phases = vec![
        Phase::settled("prefill", [0..long / 3, 0..0]),
        Phase::settled("a later chunk of prefill", [long / 3..prompt, 0..0]),
        Phase::settled("cached decode", [prompt..prompt + 1, 0..0]),
        Phase::settled("decode beside a prefill", [prompt + 1..prompt + 2, 0..short]),
    ];
    // These positions count from the end of each prompt.
    let decode = |position: usize| Rows::settled(position..position + 1);
    let drafts = |positions, settled, first_wrong| Rows { positions, settled, first_wrong };
    let absent = || Rows::settled(0..0);
    let replies = [
        ("batched decode", decode(2), decode(0)),
        ("batched decode", decode(3), decode(1)),
        ("a batch with draft tokens", drafts(4..8, 5, 7), drafts(2..4, 3, 3)),
        ("a rollback beside a second run of drafts", drafts(8..10, 5, 7), drafts(3..6, 4, 5)),
        ("batched decode after a rollback", decode(7), decode(5)),
        ("a step with draft tokens", drafts(8..11, 9, 11), absent()),
        ("decode after a wait", absent(), decode(6)),
        ("decode after accepted drafts", decode(11), absent()),
    ];
    for (name, first, second) in replies {
        phases.push(Phase { name, rows: [first.after(prompt), second.after(short)] });
    }
    phases
}
