//! Declares this node's liveliness token and subscriptions anew after every change of routes.
//!
//! This works around a fault in zenoh 1.10.2. It recomputes its routing trees at most every 100 ms
//! (`TREES_COMPUTATION_DELAY_MS`), and sends the existing declarations only to the routers that are
//! new in a tree. `Network::compute_trees` finds those by graph index, and the graph reuses a freed
//! index. So a router that joins just after another has left is taken for the old one, and never
//! learns where to send anything.
//!
//! A fresh declaration goes to every router. The subscribers declared here only attract packets;
//! those in `dispatcher` read them.
//!
//! `a_node_that_replaces_another_at_once_is_reached` fails without the repeats.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use zenoh::Wait;
use zenoh::liveliness::LivelinessToken;
use zenoh::pubsub::Subscriber;

use crate::context::{Context, Incarnation};
use crate::error::{Error, Result};
use crate::packet::To;

pub(crate) const TOKENS: &str = "exo/live/*/*";
/// Longer than zenoh takes to work out its routes.
const ROUTE_UPDATE_WAIT: Duration = Duration::from_millis(150);
/// For routers that are further away or busy.
const SECOND_TRY_PERIOD: Duration = Duration::from_secs(1);
/// For a change that this node never heard of.
const IDLE_PERIOD: Duration = Duration::from_secs(30);
/// The one before the newest stays, so that a peer that missed one still has a token.
const TOKENS_KEPT: usize = 2;

/// The owner and the generation of a liveliness token.
pub(crate) fn parse_token(key: &str) -> Option<(Incarnation, u64)> {
    let mut segments = key.rsplit('/');
    let generation = segments.next()?.parse().ok()?;
    Some((Incarnation::from_hex(segments.next()?)?, generation))
}

pub(crate) struct Declarations {
    session: zenoh::Session,
    me: Incarnation,
    generation: u64,
    tokens: VecDeque<LivelinessToken>,
    subscribers: Vec<Subscriber<()>>,
}

impl Declarations {
    pub fn start(context: &Arc<Context>, session: zenoh::Session) -> Result<()> {
        let mut declarations = Self {
            session,
            me: context.me.incarnation,
            generation: 0,
            tokens: VecDeque::new(),
            subscribers: Vec::new(),
        };
        declarations.declare().map_err(Error::start)?;
        context.spawn(declarations.repeat(context.clone()));
        Ok(())
    }

    async fn repeat(mut self, context: Arc<Context>) {
        let mut period = IDLE_PERIOD;
        loop {
            let has_changed = timeout(period, context.routes_changed.notified()).await.is_ok();
            if has_changed {
                sleep(ROUTE_UPDATE_WAIT).await;
                period = SECOND_TRY_PERIOD;
            } else {
                period = IDLE_PERIOD;
            }
            if let Err(error) = tokio::task::block_in_place(|| self.declare()) {
                tracing::debug!("cannot repeat this node's declarations: {error}");
            }
        }
    }

    fn declare(&mut self) -> zenoh::Result<()> {
        self.generation += 1;
        let mut subscribers = Vec::new();
        for key in [To::Others, To::One(self.me)].map(To::zenoh_key) {
            // zenoh sends nothing for a key expression that the session already subscribes to, so
            // two that match the same key take turns. The old one is dropped after this.
            let is_even = self.generation.is_multiple_of(2);
            let key = if is_even { format!("{key}/**") } else { format!("**/{key}") };
            subscribers.push(self.session.declare_subscriber(key).callback(drop).wait()?);
        }
        self.subscribers = subscribers;
        let key = format!("exo/live/{}/{}", self.me, self.generation);
        self.tokens.push_front(self.session.liveliness().declare_token(key).wait()?);
        self.tokens.truncate(TOKENS_KEPT);
        Ok(())
    }
}
