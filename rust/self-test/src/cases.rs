//! What is tried, by name.

use exo_engine::TrialRequest;
use exo_models::MetalKernel;

use crate::blueprint::Blueprint;
use crate::collectives::Collective;
use crate::formats::{Float, Format, Quantization};
use crate::models::Trial;
use crate::sampling;

const FOUR_BITS_WITH_FLOAT16: Format = Format {
    float: Float::Float16,
    quantization: Some(Quantization::Affine { bits: 4, group_size: 64 }),
};

pub struct Case {
    pub name: String,
    pub(crate) work: Work,
}

pub(crate) enum Work {
    Model(Trial),
    Metal(MetalKernel),
    Sampler(Vec<TrialRequest>),
    NonFiniteLogits,
    Collective(Collective),
}

impl Case {
    pub fn needs_two_ranks(&self) -> bool {
        matches!(self.work, Work::Collective(_))
    }
}

/// The most telling come first, in case time runs out.
pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |name: String, work| cases.push(Case { name, work });

    for float in [Float::Bfloat16, Float::Float32] {
        for blueprint in Blueprint::all() {
            let trial = Trial::new(blueprint, Format::dense(float));
            add(format!("{}, {}", blueprint.name, float.name()), Work::Model(trial));
        }
    }
    for (name, format) in formats() {
        let trial = Trial::new(Blueprint::named("experts"), format);
        add(format!("weights, {name}"), Work::Model(trial));
    }
    // Its heads' matrices are multiplied untransposed, which no other layer's are. MLX on a CPU
    // sums those products in the input's type, and bfloat16 would lose too much.
    let latent = Trial::new(Blueprint::named("latent attention"), FOUR_BITS_WITH_FLOAT16);
    add("weights, 4-bit latent attention".into(), Work::Model(latent));
    for (name, quantization) in [("FP8", Quantization::Fp8), ("NVFP4", Quantization::GlobalNvfp4)] {
        let format = Format { quantization: Some(quantization), ..FOUR_BITS_WITH_FLOAT16 };
        add(format!("weights, {name} latent attention"), Work::Model(Trial { format, ..latent }));
    }
    let plain = Trial::new(Blueprint::named("attention"), Format::dense(Float::Bfloat16));
    add("8-bit KV cache".into(), Work::Model(Trial { kv_8bit: true, ..plain }));

    for kernel in MetalKernel::ALL {
        add(format!("Metal kernel, {}", kernel.name()), Work::Metal(kernel));
    }
    for (name, requests) in sampling::batches() {
        add(format!("sampler, {name}"), Work::Sampler(requests));
    }
    add("sampler, non-finite logits".into(), Work::NonFiniteLogits);
    for collective in Collective::ALL {
        add(format!("two ranks, {}", collective.name()), Work::Collective(collective));
    }
    cases
}

fn formats() -> Vec<(String, Format)> {
    let affine = [(2, 32), (3, 64), (4, 32), (4, 64), (4, 128), (5, 64), (6, 64), (8, 64)];
    let affine = affine.map(|(bits, group_size)| {
        let format = Format::quantized(Quantization::Affine { bits, group_size });
        (format!("{bits}-bit in groups of {group_size}"), format)
    });
    let others = [
        ("mxfp4", Format::quantized(Quantization::Mxfp4)),
        ("nvfp4", Format::quantized(Quantization::Nvfp4)),
        ("mxfp8", Format::quantized(Quantization::Mxfp8)),
        ("NVFP4 with a global scale", Format::quantized(Quantization::GlobalNvfp4)),
        ("FP8 with a scale for each row", Format::quantized(Quantization::Fp8)),
        ("float16", Format::dense(Float::Float16)),
        ("4-bit with float16", FOUR_BITS_WITH_FLOAT16),
    ];
    affine.into_iter().chain(others.map(|(name, format)| (name.to_owned(), format))).collect()
}
