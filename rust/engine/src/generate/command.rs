//! What the leader is told.

use std::sync::mpsc::Sender;

use exo_types::prefill::Frame;
use exo_types::runner::RequestId;

use super::reply_stream::ReplyStream;
use crate::error::Result;
use crate::kv_transfer::KvTransfer;
use crate::scheduler::Job;
use crate::trace::Recording;

pub(crate) enum Command {
    Submit(Box<Submission>),
    /// From a linked instance.
    KvFrame(RequestId, Frame),
    /// Asks for the logits of the draft head, if there is one, for the tokens that follow a prompt.
    /// Only for a lone rank.
    DraftLogits {
        prompt: Vec<u32>,
        following: Vec<u32>,
        reply: Sender<Option<Result<Vec<f32>>>>,
    },
}

pub(crate) struct Submission {
    pub(super) job: Job,
    /// Unset for a prompt that is prefilled for a linked instance.
    pub(super) reply: Option<ReplyStream>,
    pub(super) transfer: Option<KvTransfer>,
    pub(super) recording: Option<Recording>,
}
