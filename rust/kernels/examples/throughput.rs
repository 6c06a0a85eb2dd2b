//! Times the kernels alone: `cargo run --release -p exo-kernels --example throughput [ISA] [THREADS]`.

use std::time::Instant;

use exo_kernels::{Arena, Attention, Cpu, Float, Isa, KvPages, Product, Sequence, Source};

/// Weights for each case, so that no cache holds them.
const BYTES: usize = 512 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let isa = arguments.next().map_or(Ok(Isa::best()), |name| name.parse())?;
    let cpu = Cpu::new(isa, arguments.next().map_or(Ok(2), |count| count.parse())?);
    println!("{}, {} threads", isa.name(), cpu.threads());
    for (bits, rows, columns) in
        [(4, 8192, 2048), (4, 2048, 8192), (8, 8192, 2048), (16, 8192, 2048)]
    {
        products(&cpu, bits, rows, columns)?;
    }
    attention(&cpu);
    Ok(())
}

fn fastest(mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64()
    };
    (0..5).map(time).fold(f64::INFINITY, f64::min)
}

fn products(
    cpu: &Cpu,
    bits: usize,
    rows: usize,
    columns: usize,
) -> Result<(), exo_kernels::FormatError> {
    let (codes, scales) =
        (&vec![0x3c; rows * columns * bits / 8], &vec![0x3c; rows * columns / 32]);
    let source = match bits {
        16 => Source::Dense { float: Float::Bf16, values: codes },
        _ => Source::Affine { bits, group: 64, codes, float: Float::Bf16, scales, biases: scales },
    };
    let arena = &mut Arena::default();
    let matrices = (0..BYTES / codes.len())
        .map(|_| cpu.pack(arena, rows, columns, source))
        .collect::<Result<Vec<_>, _>>()?;
    print!("{bits:2} bits, {rows} by {columns}:");
    for count in [1, 4, 8, 256] {
        let matrices = &matrices[..if count > 8 { 4 } else { matrices.len() }];
        let (input, mut output) = (vec![0.5; count * columns], vec![0.0; count * rows]);
        let seconds = fastest(|| {
            matrices
                .iter()
                .for_each(|matrix| cpu.multiply(&input, &mut [Product::new(matrix, &mut output)]))
        });
        let rate = matrices.len() as f64 / seconds / 1e9;
        match count {
            ..=8 => print!("  {count} rows {:5.1} GB/s", rate * matrices[0].bytes() as f64),
            _ => println!("  {count} rows {:4.0} GMAC/s", rate * (count * rows * columns) as f64),
        }
    }
    Ok(())
}

fn attention(cpu: &Cpu) {
    let (heads, width, depth) = (32, 64, 4096);
    let shape = Attention {
        heads,
        kv_heads: heads,
        head_dim: width,
        v_head_dim: width,
        scale: 0.1,
        window: None,
        sinks: None,
        lookahead: None,
        rotation: None,
    };
    let input = vec![0.5; depth * heads * width];
    let mut layers = vec![KvPages::default(); 12];
    for pages in &mut layers {
        cpu.append(&shape, &input, &input, &mut [Sequence { rows: 0..depth, pages }]);
    }
    let mut time = |count: usize, layer_count: usize| {
        let mut output = vec![0.0; count * heads * width];
        let mut attend =
            |pages| cpu.attend(&shape, &input, &[Sequence { rows: 0..count, pages }], &mut output);
        let layers = &mut layers[..layer_count];
        let start = Instant::now();
        layers.iter_mut().for_each(&mut attend);
        (layer_count * count * 2 * depth * heads * width) as f64
            / start.elapsed().as_secs_f64()
            / 1e9
    };
    let mut best = |count, layers| (0..5).map(|_| time(count, layers)).fold(0.0, f64::max);
    println!(
        "attention at depth {depth}:  1 row {:.1} GB/s  256 rows {:.0} GMAC/s",
        2.0 * best(1, 12),
        best(256, 1)
    );
}
