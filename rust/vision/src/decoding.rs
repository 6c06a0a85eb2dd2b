//! When a picture is decoded and resized, and how much memory that may take in one process.
//!
//! A new file is decoded as its prompt is read, which shows whether it is sound, and its views are
//! kept for the tower. A chat sends its images again with every turn, and their tokens are usually
//! cached, so a file that is known to be sound is decoded only if the tower asks for it.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, MutexGuard};

use crate::{Digest, Picture, Pixels, Processor};

/// How many files are remembered as sound.
const REMEMBERED: usize = 1024;
static SOUND: Mutex<VecDeque<Digest>> = Mutex::new(VecDeque::new());

/// One picture up to this size and one larger one are decoded at a time, so that a screenshot does
/// not wait for a photograph.
const SMALL_PIXELS: usize = 4_000_000;
static DECODING_SMALL: Mutex<()> = Mutex::new(());
static DECODING_LARGE: Mutex<()> = Mutex::new(());

/// Of all views that wait for a tower. Past it they are dropped, and made again when needed.
const MAX_KEPT_BYTES: usize = 48 << 20;
static KEPT_BYTES: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct KeptViews {
    views: Vec<Pixels>,
    bytes: usize,
}

impl KeptViews {
    fn if_there_is_room(views: Vec<Pixels>) -> Option<Self> {
        let bytes = views.iter().map(|view| view.values.len()).sum();
        let earlier = KEPT_BYTES.fetch_add(bytes, Ordering::Relaxed);
        let kept = Self { views, bytes };
        (earlier + bytes <= MAX_KEPT_BYTES).then_some(kept)
    }
}

impl Drop for KeptViews {
    fn drop(&mut self) {
        KEPT_BYTES.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

impl Picture {
    /// Fails where [`Self::views`] would. It may take seconds.
    pub fn prepare(&self, processor: &Processor) -> Result<(), String> {
        if self.is_known_to_be_sound() {
            return Ok(());
        }
        let _turn = self.wait_for_turn();
        // The turn before may have been another request's, with the same file.
        if self.is_known_to_be_sound() {
            return Ok(());
        }
        let views = processor.views(self.pixels()?)?;
        *self.kept.lock() = KeptViews::if_there_is_room(views);
        let mut sound = SOUND.lock();
        sound.truncate(REMEMBERED - 1);
        sound.push_front(self.digest);
        Ok(())
    }

    /// Those that [`Self::prepare`] has kept, if any. It returns at once.
    pub fn take_views(&self) -> Option<Vec<Pixels>> {
        let mut kept = self.kept.lock().take()?;
        Some(std::mem::take(&mut kept.views))
    }

    /// Decodes and resizes the picture, which may take seconds.
    pub fn views(&self, processor: &Processor) -> Result<Vec<Pixels>, String> {
        let _turn = self.wait_for_turn();
        processor.views(self.pixels()?)
    }

    fn is_known_to_be_sound(&self) -> bool {
        SOUND.lock().contains(&self.digest)
    }

    pub(crate) fn wait_for_turn(&self) -> MutexGuard<'static, ()> {
        if self.size.width * self.size.height <= SMALL_PIXELS {
            DECODING_SMALL.lock()
        } else {
            DECODING_LARGE.lock()
        }
    }
}
