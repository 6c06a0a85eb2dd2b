//! Has a picture's views ready for the tower, without decoding on the thread that owns MLX.
//!
//! They were usually made as the prompt was read. Otherwise, as after a preemption, another thread
//! makes them again.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use exo_vision::{Digest, Picture, Pixels, Processor};

use crate::background::{self, Priority};
use crate::error::{Error, Result};
use crate::protocol::Slot;

pub(crate) type Waker = Arc<dyn Fn() + Send + Sync>;

/// Those of a picture that the tower has not taken, by their index.
struct Views {
    digest: Digest,
    remaining: HashMap<usize, Pixels>,
}

struct Decoding {
    slot: Slot,
    digest: Digest,
    result: Receiver<Result<Vec<Pixels>, String>>,
}

pub(super) struct PictureDecoder {
    processor: Processor,
    waker: Waker,
    /// Of each sequence's latest picture, so that its tiles share one decoding.
    views: HashMap<Slot, Views>,
    decoding: Option<Decoding>,
}

impl PictureDecoder {
    pub(super) fn new(processor: Processor, waker: Waker) -> Self {
        Self { processor, waker, views: HashMap::new(), decoding: None }
    }

    /// Unset if it is not ready, in which case the waker will be called.
    pub(super) fn take_view(
        &mut self,
        slot: Slot,
        picture: &Picture,
        index: usize,
    ) -> Result<Option<Pixels>> {
        self.collect()?;
        if let Some(views) = picture.take_views() {
            self.store(slot, picture.digest, views);
        }
        let views = self.views.get_mut(&slot).filter(|views| views.digest == picture.digest);
        let view = views.and_then(|views| views.remaining.remove(&index));
        if view.is_none() && self.decoding.is_none() {
            self.decoding = Some(self.decode(slot, picture.clone())?);
        }
        Ok(view)
    }

    fn store(&mut self, slot: Slot, digest: Digest, views: Vec<Pixels>) {
        let remaining = views.into_iter().enumerate().collect();
        self.views.insert(slot, Views { digest, remaining });
    }

    fn collect(&mut self) -> Result<()> {
        if let Some(Decoding { slot, digest, result }) = &self.decoding
            && let Ok(views) = result.try_recv()
        {
            self.store(*slot, *digest, views.map_err(Error::Image)?);
            self.decoding = None;
        }
        Ok(())
    }

    fn decode(&self, slot: Slot, picture: Picture) -> Result<Decoding> {
        let (sender, result) = mpsc::channel();
        let digest = picture.digest;
        let (processor, wake) = (self.processor.clone(), Arc::clone(&self.waker));
        let work = move || {
            let views = catch_unwind(AssertUnwindSafe(|| picture.views(&processor)));
            // The engine may have stopped.
            sender.send(views.unwrap_or_else(|_| Err("made the decoder panic".into()))).ok();
            wake();
        };
        background::spawn("exo-picture", Priority::Low, work)
            .map_err(|error| Error::Image(format!("got no thread to decode it: {error}")))?;
        Ok(Decoding { slot, digest, result })
    }

    /// Drops the views of sequences that have left.
    pub(super) fn retain(&mut self, is_running: impl Fn(Slot) -> bool) {
        self.views.retain(|slot, _| is_running(*slot));
        self.decoding.take_if(|it| !is_running(it.slot) && it.result.try_recv().is_ok());
    }
}
