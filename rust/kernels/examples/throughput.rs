//! Times the kernels alone: `cargo run --release -p exo-kernels --example throughput [ISA] [THREADS]`.

use std::time::Instant;

use exo_kernels::{
    Arena, Attention, Cpu, Float, FormatError, Isa, KvPages, Matrix, Nested, Product, Sequence,
    Source,
};

/// Weights for each case, so that no cache holds them.
const BYTES: usize = 256 << 20;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let isa = arguments.next().map_or(Ok(Isa::best()), |name| name.parse())?;
    let cpu = Cpu::new(isa, arguments.next().map_or(Ok(2), |count| count.parse())?);
    println!("{}, {} threads", cpu.isa().name(), cpu.threads());
    let cases = [
        (4, 8192, 2048),
        (4, 2048, 8192),
        (4, 1536, 576),
        (8, 2048, 2048),
        (16, 2048, 2048),
        (16, 768, 3072),
        (32, 1536, 384),
    ];
    for (bits, rows, columns) in cases {
        let (codes, scales) =
            (&vec![0x3c; rows * columns * bits / 8], &vec![0x3c; rows * columns / 32]);
        let source = match bits {
            16 => Source::Dense { float: Float::Bf16, values: codes },
            32 => Source::Dense { float: Float::F32, values: codes },
            _ => Source::Affine {
                bits,
                group: 64,
                codes,
                float: Float::Bf16,
                scales,
                biases: scales,
            },
        };
        products(&cpu, &format!("{bits} bits"), source, [rows, columns])?;
    }
    gguf_products(&cpu)?;
    attention(&cpu);
    encoder_attention(&cpu);
    Ok(())
}

/// Other work only ever slows a run, so the best counts.
fn fastest(runs: usize, mut work: impl FnMut(usize)) -> f64 {
    let time = |run| {
        let start = Instant::now();
        work(run);
        start.elapsed().as_secs_f64()
    };
    (0..runs).map(time).fold(f64::INFINITY, f64::min)
}

fn gguf_products(cpu: &Cpu) -> Result<(), FormatError> {
    let shape @ [rows, columns] = [8192, 2048];
    let bytes = vec![0x3c; rows * columns];
    let bits_each = |bits: usize| &bytes[..rows * columns * bits / 8];
    for (name, bits) in [("Q4_0", 4), ("Q8_0", 8)] {
        let (codes, scales) = (bits_each(bits), &bytes[..rows * columns / 16]);
        let source =
            Source::Affine { bits, group: 32, codes, float: Float::F16, scales, biases: scales };
        products(cpu, name, source, shape)?;
    }
    for (kind, bits) in [(Nested::Q2K, 2), (Nested::Q4K, 4), (Nested::Q6K, 6), (Nested::Iq4Xs, 4)] {
        let source = Source::Nested { kind, codes: bits_each(bits), factors: bits_each(2) };
        products(cpu, &format!("{kind:?}"), source, shape)?;
    }
    Ok(())
}

fn products(
    cpu: &Cpu,
    name: &str,
    source: Source,
    [rows, columns]: [usize; 2],
) -> Result<(), FormatError> {
    let bytes = cpu.pack(&mut Arena::default(), rows, columns, source)?.bytes();
    let arena = &mut Arena::default();
    let matrices = (0..BYTES / bytes)
        .map(|_| cpu.pack(arena, rows, columns, source))
        .collect::<Result<Vec<_>, _>>()?;
    print!("{name:>7}, {rows:4} by {columns:4}:");
    for count in [1, 2, 4, 8, 256] {
        let (input, mut output) = (vec![0.5; count * columns], vec![0.0; count * rows]);
        let per_run = if count > 8 { 1 } else { (8usize << 20).div_ceil(bytes) };
        let runs: Vec<&[Matrix]> = matrices.chunks_exact(per_run).collect();
        let seconds = fastest(if count > 8 { 12 } else { 60 }, |run| {
            for matrix in runs[run % runs.len()] {
                cpu.multiply(&input, &mut [Product::new(matrix, &mut output)]);
            }
        });
        let rate = per_run as f64 / seconds / 1e9;
        match count {
            ..=8 => print!("  {count} rows {:4.1} GB/s", rate * bytes as f64),
            _ => println!("  {count} rows {:4.0} GMAC/s", rate * (count * rows * columns) as f64),
        }
    }
    Ok(())
}

fn shape(heads: usize, width: usize) -> Attention<'static> {
    Attention {
        heads,
        kv_heads: heads,
        head_dim: width,
        v_head_dim: width,
        scale: 0.1,
        window: None,
        is_chunked: false,
        blocks: None,
        sinks: None,
        lookahead: None,
        rotation: None,
    }
}

fn encoder_attention(cpu: &Cpu) {
    for (heads, width, tokens, float) in [(12, 64, 1024, Float::Bf16), (12, 32, 128, Float::F32)] {
        let input = &vec![0.5; tokens * heads * width];
        let (output, rows) = (&mut input.clone(), 0..tokens);
        let seconds = fastest(12, |_| {
            let sequences = std::slice::from_ref(&rows);
            cpu.attend_bidirectionally(
                &shape(heads, width),
                float,
                [&input[..]; 3],
                sequences,
                output,
            );
        });
        let rate = (2 * tokens * tokens * heads * width) as f64 / seconds / 1e9;
        println!("an encoder's attention over {tokens} tokens: {rate:.0} GMAC/s");
    }
}

fn attention(cpu: &Cpu) {
    let (heads, width, depth) = (32, 64, 2048);
    let shape = shape(heads, width);
    let input = vec![0.5; depth * heads * width];
    let mut layers = vec![KvPages::default(); 12];
    for pages in &mut layers {
        cpu.append(&shape, &input, &input, &mut [Sequence { rows: 0..depth, pages }]);
    }
    let mut rate = |count: usize| {
        let mut output = vec![0.0; count * heads * width];
        let seconds = fastest(24, |run| {
            let sequence = Sequence { rows: 0..count, pages: &mut layers[run % 12] };
            cpu.attend(&shape, &input, &[sequence], &mut output);
        });
        (count * 2 * depth * heads * width) as f64 / seconds / 1e9
    };
    println!(
        "attention at depth {depth}:  1 row {:.1} GB/s  48 rows {:.0} GMAC/s",
        2.0 * rate(1),
        rate(48)
    );
}
