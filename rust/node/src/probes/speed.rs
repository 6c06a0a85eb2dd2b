//! How fast this node computes: reading weights limits decoding, and arithmetic limits prefill.

use std::env;
use std::num::NonZero;
use std::ops::RangeInclusive;
use std::thread::available_parallelism;
use std::time::{Duration, Instant};

use exo_kernels::{Arena, Cpu, Float, Isa, Matrix, Product, Source};
use exo_types::switch;

/// In 4 bits, a square matrix of this width takes 2.25 MiB.
const COLUMNS: usize = 2048;
const GROUP: usize = 64;
/// Together they are larger than the caches. Those grow with the cores, and so does each matrix.
const MATRICES: usize = 28;
const MAX_ROWS: usize = 4 * COLUMNS;
/// Enough input rows that memory is no limit.
const PREFILL_ROWS: usize = 32;
/// How many products are timed for each figure. Past the time limit, the least number is enough.
const SAMPLES: RangeInclusive<usize> = 8..=256;
const TIME_LIMIT: Duration = Duration::from_millis(100);
const GIGABYTE: u64 = 1_000_000_000;

/// The driver does not tell a card's bandwidth. This is that of the slowest that MLX supports.
pub(super) const CUDA_BYTES_PER_SECOND: u64 = 250 * GIGABYTE;

pub(super) struct CpuSpeed {
    pub threads: usize,
    pub bytes_per_second: u64,
    pub multiply_adds_per_second: u64,
}

/// Times the kernels that a runner would use, on as many threads. Blocks for a few tenths of a
/// second. Unset if there is no memory for the weights.
pub(super) fn measure_cpu(threads: Option<usize>) -> Option<CpuSpeed> {
    let threads = threads.unwrap_or_else(|| available_parallelism().map_or(1, NonZero::get));
    let cpu = Cpu::new(instruction_set(&env::var("EXO_CPU_KERNELS").unwrap_or_default()), threads);
    let rows = (threads / 2).clamp(1, MAX_ROWS / COLUMNS) * COLUMNS;
    let matrices = weights(&cpu, rows)?;
    let bytes = matrices[0].bytes() as f64;
    let multiply_adds = (PREFILL_ROWS * rows * COLUMNS) as f64;
    Some(CpuSpeed {
        threads,
        bytes_per_second: (bytes / product_seconds(&cpu, &matrices, 1)) as u64,
        multiply_adds_per_second: (multiply_adds / product_seconds(&cpu, &matrices, PREFILL_ROWS))
            as u64,
    })
}

/// The lower quartile. A product is brief, so on a busy machine most still run undisturbed, and
/// the very fastest may have found their weights in a cache.
fn product_seconds(cpu: &Cpu, matrices: &[Matrix], input_rows: usize) -> f64 {
    let input = vec![0.5; input_rows * COLUMNS];
    let mut output = vec![0.0; input_rows * matrices[0].rows()];
    let began = Instant::now();
    let mut times = Vec::new();
    for matrix in matrices.iter().cycle().take(*SAMPLES.end()) {
        let start = Instant::now();
        cpu.multiply(&input, &mut [Product::new(matrix, &mut output)]);
        times.push(start.elapsed());
        if times.len() >= *SAMPLES.start() && began.elapsed() > TIME_LIMIT {
            break;
        }
    }
    times.sort_unstable();
    times[times.len() / 4].max(Duration::from_micros(1)).as_secs_f64()
}

/// With the kernels off, the plain ones stand in for MLX's CPU operations.
fn instruction_set(setting: &str) -> Isa {
    match switch::parse("EXO_CPU_KERNELS", setting) {
        Ok(Some(false)) => Isa::Portable,
        Ok(_) => Isa::best(),
        Err(_) => setting.trim().to_ascii_lowercase().parse().unwrap_or(Isa::Portable),
    }
}

fn weights(cpu: &Cpu, rows: usize) -> Option<Vec<Matrix>> {
    // Two of these bytes make a bfloat16 of about 0.01.
    let codes = &vec![0x3c; rows * COLUMNS / 2];
    let scales = &vec![0x3c; rows * COLUMNS / GROUP * 2];
    let source =
        Source::Affine { bits: 4, group: GROUP, codes, float: Float::Bf16, scales, biases: scales };
    let arena = &mut Arena::default();
    (0..MATRICES).map(|_| cpu.pack(arena, rows, COLUMNS, source).ok()).collect()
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
