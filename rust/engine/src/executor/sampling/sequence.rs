//! What the sampler keeps for one slot.
//!
//! A penalised sequence takes 4 bytes for each token, and about 20 for each distinct one in a
//! penalty's range. That is negligible beside its cache, with which it is freed.

use super::counts::Counts;
use super::random::uniform;
use super::token::Token;
use crate::error::{Error, Result};
use crate::protocol::{Entry, InputTokens, SamplerParams, SamplerStart};

/// All that decides one row's token, apart from its logits.
pub(super) struct Row<'a> {
    pub(super) params: &'a SamplerParams,
    /// The number of tokens in the reply before this one.
    pub(super) index: usize,
    /// The distinct tokens in the repetition penalty's window, if it is on.
    pub(super) repeated: &'a [u32],
    /// The distinct tokens of the reply, if the presence or the frequency penalty is on.
    pub(super) replied: &'a [u32],
    pub(super) reply_counts: &'a [u32],
    /// The token just before this one, if it is still on the device. Those lists leave it out.
    pub(super) unread: Option<&'a Token>,
    pub(super) mask: Option<&'a [u32]>,
    pub(super) top_logprobs: Option<usize>,
}

impl<'a> Row<'a> {
    /// After no tokens that a penalty counts.
    pub(super) fn new(params: &'a SamplerParams, index: usize) -> Self {
        Self {
            params,
            index,
            repeated: &[],
            replied: &[],
            reply_counts: &[],
            unread: None,
            mask: None,
            top_logprobs: params.top_logprobs,
        }
    }

    pub(super) fn uniform(&self) -> f32 {
        uniform(self.params.seed, self.index)
    }
}

pub(super) struct Sequence {
    params: SamplerParams,
    prompt_length: usize,
    /// Unset if no penalty is on.
    history: Option<History>,
    /// What [`InputTokens::Pending`] stands for, and at which position.
    latest: Option<(usize, Token)>,
}

impl Sequence {
    /// `position` is that of the entry which `start` came with.
    pub(super) fn new(start: &SamplerStart, position: usize) -> Result<Self> {
        let SamplerStart { params, prompt_length, history: tokens } = start.clone();
        let first = position.checked_sub(tokens.len()).ok_or_else(out_of_step)?;
        let is_penalized = params.penalizes_repetition() || params.penalizes_reply();
        let history = is_penalized.then(|| History { first, tokens, ..History::default() });
        Ok(Self { params, prompt_length, history, latest: None })
    }

    pub(super) fn set_latest(&mut self, position: usize, token: Token) {
        self.latest = Some((position, token));
    }

    pub(super) fn pending_token(&self, position: usize) -> Result<Token> {
        match &self.latest {
            Some((at, token)) if *at == position => Ok(token.clone()),
            _ => Err(out_of_step()),
        }
    }

    /// Replaces whatever it has from the entry's position on with the entry's tokens.
    pub(super) fn follow(&mut self, entry: &Entry) -> Result<()> {
        let is_pending = entry.input == InputTokens::Pending;
        let pending = is_pending.then(|| self.pending_token(entry.position)).transpose()?;
        let Some(history) = &mut self.history else { return Ok(()) };
        history.replace_from(entry.position, entry.input.known())?;
        match pending {
            Some(Token::Known(token)) => history.tokens.push(token),
            unread => history.unread = unread,
        }
        Ok(())
    }

    /// For the token that follows the sequence's first `length`.
    pub(super) fn row(&mut self, length: usize) -> Result<Row<'_>> {
        let index = length.checked_sub(self.prompt_length).ok_or_else(out_of_step)?;
        let row = Row::new(&self.params, index);
        let Some(history) = &mut self.history else { return Ok(row) };
        let is_last_unread = length > history.end();
        let end = history.offset(length.min(history.end()))?;
        if self.params.penalizes_repetition() {
            let start = history.offset(length.saturating_sub(self.params.repetition_window))?;
            history.in_window.move_to(start..end, &history.tokens);
        }
        if self.params.penalizes_reply() {
            let start = history.offset(self.prompt_length)?;
            history.in_reply.move_to(start..end, &history.tokens);
        }
        Ok(Row {
            repeated: history.in_window.tokens(),
            replied: history.in_reply.tokens(),
            reply_counts: history.in_reply.counts(),
            unread: history.unread.as_ref().filter(|_| is_last_unread),
            ..row
        })
    }

    /// Whether it has all that the penalties need of the tokens before `position`.
    pub(super) fn reaches(&self, position: usize) -> bool {
        let reaches = |history: &History| position <= history.end() + history.unread.iter().len();
        self.history.as_ref().is_none_or(reaches)
    }

    /// Lends the row that would follow if the sequence went on with `tokens` from `position`.
    pub(super) fn with_row_after(
        &mut self,
        position: usize,
        tokens: &[u32],
        use_row: impl FnOnce(Row),
    ) -> Result<()> {
        let mut replaced = (Vec::new(), None);
        if let Some(history) = &mut self.history {
            history.read_before(position)?;
            replaced =
                (history.tokens[history.offset(position)?..].to_vec(), history.unread.take());
            history.replace_from(position, tokens)?;
        }
        use_row(self.row(position + tokens.len())?);
        if let Some(history) = &mut self.history {
            history.replace_from(position, &replaced.0)?;
            history.unread = replaced.1;
        }
        Ok(())
    }
}

/// A sequence's tokens, from the first that a penalty looks at.
#[derive(Default)]
struct History {
    /// The position of `tokens[0]`.
    first: usize,
    tokens: Vec<u32>,
    /// One more token, which is still on the device.
    unread: Option<Token>,
    in_window: Counts,
    in_reply: Counts,
}

impl History {
    fn end(&self) -> usize {
        self.first + self.tokens.len()
    }

    /// Where `position` is in `tokens`.
    fn offset(&self, position: usize) -> Result<usize> {
        let offset = position.checked_sub(self.first);
        offset.filter(|&offset| offset <= self.tokens.len()).ok_or_else(out_of_step)
    }

    /// The unread token was the input of an earlier step, so this does not wait for the latest.
    fn read_before(&mut self, position: usize) -> Result<()> {
        let is_before = self.end() < position;
        if let Some(token) = self.unread.take_if(|_| is_before) {
            self.tokens.push(token.read()?);
        }
        Ok(())
    }

    fn replace_from(&mut self, position: usize, tokens: &[u32]) -> Result<()> {
        self.read_before(position)?;
        self.unread = None;
        let length = self.offset(position)?;
        self.in_window.truncate(length, &self.tokens);
        self.in_reply.truncate(length, &self.tokens);
        self.tokens.truncate(length);
        self.tokens.extend(tokens);
        Ok(())
    }
}

pub(super) fn out_of_step() -> Error {
    Error::Ring("this rank's sampler does not have the tokens that the plan expects".into())
}
