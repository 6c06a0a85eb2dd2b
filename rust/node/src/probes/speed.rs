//! How fast this node reads weights, which is what limits decoding.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

/// Larger than the caches.
const PROBE_BYTES: usize = 64 << 20;
const MAX_THREADS: usize = 8;
/// Other work only ever slows a pass, so the best counts. A node is busy as it starts, and with a
/// few passes, equal machines differed twofold and got unequal shares.
const PASSES: usize = 48;
const GIGABYTE: u64 = 1_000_000_000;

/// The driver does not tell a card's bandwidth. This is that of the slowest that MLX supports.
pub(super) const CUDA_BYTES_PER_SECOND: u64 = 250 * GIGABYTE;

/// Blocks for a tenth of a second or two.
pub(super) fn measure_memory(threads: Option<usize>) -> u64 {
    let available = || thread::available_parallelism().map_or(1, usize::from);
    let threads = threads.unwrap_or_else(available).clamp(1, MAX_THREADS);
    let buffer = vec![1u8; PROBE_BYTES];
    let pass = |_| {
        let start = Instant::now();
        thread::scope(|scope| {
            for part in buffer.chunks(PROBE_BYTES / threads) {
                // Comparing two halves is the C library's fastest loop that only reads.
                let (left, right) = part.split_at(part.len() / 2);
                scope.spawn(move || black_box(black_box(left) == black_box(&right[..left.len()])));
            }
        });
        start.elapsed()
    };
    let best = (0..PASSES).map(pass).min().unwrap_or_default().max(Duration::from_micros(1));
    (PROBE_BYTES as f64 / best.as_secs_f64()) as u64
}

/// Apple's figure for the chip, since its GPU reads far faster than a CPU probe shows. Where
/// models differ, the lower one.
pub(super) fn apple_gpu(chip: &str) -> Option<u64> {
    let gigabytes = match chip.strip_prefix("Apple ")? {
        "M1" => 68,
        "M2" | "M3" => 100,
        "M4" => 120,
        "M3 Pro" | "M5" => 150,
        "M1 Pro" | "M2 Pro" => 200,
        "M4 Pro" => 273,
        "M3 Max" => 300,
        "M1 Max" | "M2 Max" | "M4 Max" => 400,
        "M1 Ultra" | "M2 Ultra" | "M3 Ultra" => 800,
        // A newer chip is at least as fast as the last of its class.
        newer if newer.ends_with("Ultra") => 800,
        newer if newer.ends_with("Max") => 400,
        newer if newer.ends_with("Pro") => 273,
        _ => return None,
    };
    Some(gigabytes * GIGABYTE)
}
