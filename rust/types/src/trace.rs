//! Where one request's time went, rank by rank.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trace {
    pub name: String,
    pub spans: Vec<Span>,
}

/// Microseconds on rank 0's clock, from when the request reached it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    pub name: String,
    pub category: Category,
    pub rank: usize,
    /// Whether the time was spent on the link from `rank` to the next, rather than on the rank.
    pub on_link: bool,
    pub start_us: u64,
    pub duration_us: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Category {
    Queueing,
    Prefill,
    Decode,
    Transfer,
    Waiting,
    /// An image model's work.
    Compute,
    /// An image model's states and predictions, on a link.
    Comms,
}
