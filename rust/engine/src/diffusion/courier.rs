//! Encodes pictures into files on a thread of its own. A request's other events go the same way, so
//! that they keep their order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use exo_types::generation::{
    ErrorKind, GeneratedImage, GenerationError, GenerationEvent, ImagePreview,
};
use exo_vision::Pixels;
use parking_lot::Mutex;

use crate::background::{self, Priority};
use crate::error::{Error, Result};
use crate::output::EventSink;

/// Past this many, the model waits. Encoding a picture is far quicker than making one.
const MAX_QUEUED: usize = 16;

/// Where one request's events go.
pub(super) struct Reply {
    sink: Mutex<EventSink>,
    is_over: AtomicBool,
}

impl Reply {
    pub(super) fn new(sink: EventSink) -> Arc<Self> {
        Arc::new(Self { sink: Mutex::new(sink), is_over: AtomicBool::new(false) })
    }

    /// It overtakes whatever the courier still has.
    pub(super) fn send_now(&self, event: GenerationEvent) {
        let is_last = event.is_last();
        if !self.is_over() && ((*self.sink.lock())(event).is_break() || is_last) {
            self.abandon();
        }
    }

    pub(super) fn abandon(&self) {
        self.is_over.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Relaxed)
    }
}

/// A picture that is still to be encoded.
pub(super) struct Parcel {
    pub(super) pixels: Pixels,
    /// With no `base64` yet.
    pub(super) image: GeneratedImage,
    pub(super) compression: Option<u32>,
    /// A preview's index, and how many the picture has.
    pub(super) partial: Option<(u32, u32)>,
}

impl Parcel {
    fn into_event(self) -> GenerationEvent {
        let Self { pixels, mut image, compression, partial } = self;
        match pixels.encode(image.format, compression) {
            Ok(file) => image.base64 = BASE64_STANDARD.encode(file),
            Err(fault) => {
                let message = format!("the picture {fault}");
                return GenerationEvent::Failed(GenerationError::new(ErrorKind::Internal, message));
            }
        }
        match partial {
            Some((partial_index, total_partials)) => {
                GenerationEvent::ImagePreview(ImagePreview { partial_index, total_partials, image })
            }
            None => GenerationEvent::Image(image),
        }
    }
}

type Task = Box<dyn FnOnce() + Send>;

pub(super) struct Courier {
    tasks: SyncSender<Task>,
    thread: JoinHandle<()>,
}

impl Courier {
    pub(super) fn start() -> Result<Self> {
        let (tasks, queued) = mpsc::sync_channel::<Task>(MAX_QUEUED);
        let work = move || queued.into_iter().for_each(|task| task());
        let thread = background::spawn("exo-courier", Priority::Normal, work)
            .map_err(|error| Error::Memory(format!("cannot start a thread: {error}")))?;
        Ok(Self { tasks, thread })
    }

    pub(super) fn send(&self, reply: &Arc<Reply>, event: GenerationEvent) {
        let reply = Arc::clone(reply);
        self.run(move || reply.send_now(event));
    }

    pub(super) fn send_picture(&self, reply: &Arc<Reply>, parcel: Parcel) {
        let reply = Arc::clone(reply);
        self.run(move || {
            if !reply.is_over() {
                reply.send_now(parcel.into_event());
            }
        });
    }

    /// After all that it has been given so far.
    pub(super) fn run(&self, task: impl FnOnce() + Send + 'static) {
        assert!(self.tasks.send(Box::new(task)).is_ok(), "the courier's thread has panicked");
    }

    /// Waits until everything is delivered.
    pub(super) fn stop(self) {
        drop(self.tasks);
        // A panic there has been printed.
        self.thread.join().ok();
    }
}
