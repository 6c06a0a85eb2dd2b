//! Memory for weights. A decode step reads all of them once, so they sit in huge pages, which
//! spares the TLB, and one after another, in the order in which they are loaded and used.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use crate::simd::Line;

const HUGE_PAGE: usize = 2 << 20;
/// Untouched pages cost nothing, so the unused end of a region wastes one page at most.
const REGION: usize = 256 << 20;

/// Hands out zeroed memory. A region is returned to the system when its last buffer is dropped.
#[derive(Default)]
pub struct Arena {
    region: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    pub(crate) fn allocate(&mut self, lines: usize) -> io::Result<Lines> {
        let bytes = lines * size_of::<Line>();
        let region = match self.region.take().filter(|region| self.used + bytes <= region.len()) {
            Some(region) => region,
            None => {
                let region = MmapRaw::from(MmapMut::map_anon(bytes.max(REGION) + HUGE_PAGE)?);
                // Only a hint: the system may have huge pages turned off.
                #[cfg(target_os = "linux")]
                region.advise(memmap2::Advice::HugePage).ok();
                self.used = region.as_ptr().align_offset(HUGE_PAGE);
                Arc::new(region)
            }
        };
        let buffer = Lines { region: Arc::clone(&region), offset: self.used, lines };
        self.used += bytes;
        self.region = Some(region);
        Ok(buffer)
    }
}

pub(crate) struct Lines {
    region: Arc<MmapRaw>,
    offset: usize,
    lines: usize,
}

impl Lines {
    fn start(&self) -> *mut Line {
        self.region.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

impl Deref for Lines {
    type Target = [Line];

    fn deref(&self) -> &[Line] {
        // SAFETY: the arena gave this aligned, initialised part of the region to `self` alone.
        unsafe { std::slice::from_raw_parts(self.start(), self.lines) }
    }
}

impl DerefMut for Lines {
    fn deref_mut(&mut self) -> &mut [Line] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.lines) }
    }
}
