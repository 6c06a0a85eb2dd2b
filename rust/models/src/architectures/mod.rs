//! How layers are wired into a model: one file for each [`Family`] of architectures.
//!
//! An architecture that is made of existing layers in Llama's layout needs nothing here. Its config
//! in `exo-checkpoint` describes each layer, and [`decoder`] builds them.

mod architecture;
mod attention_residuals;
mod bert;
mod decoder;
mod deepseek_v4;
mod deepseek_v41;
mod draft_layer;
mod encoder;
mod gemma4;
mod mpnet;
pub(crate) mod mtp;
mod nemotron_h;
mod nomic_bert;
mod readout;
mod sublayers;

use exo_checkpoint::{Checkpoint, Family, ModelConfig};

pub(crate) use self::architecture::{Architecture, Block, FinalNorm, Head};
use self::attention_residuals::AttentionResiduals;
use self::decoder::Decoder;
use self::deepseek_v4::DeepseekV4;
use self::deepseek_v41::DeepseekV41;
pub(crate) use self::draft_layer::DraftLayer;
pub use self::draft_layer::Prediction;
use self::encoder::Encoder;
pub(crate) use self::gemma4::Assistant;
use self::gemma4::Gemma;
use self::mpnet::Mpnet;
use self::nemotron_h::NemotronH;
use self::nomic_bert::NomicBert;
pub(crate) use self::readout::Readout;

pub(crate) fn build<'a>(
    config: &'a ModelConfig,
    checkpoint: &Checkpoint,
) -> Box<dyn Architecture + 'a> {
    match config.family {
        Family::Decoder => Box::new(Decoder::new(config)),
        Family::Qwen3Next => Box::new(Decoder::qwen3_next(config, checkpoint)),
        Family::Step3p5 => Box::new(Decoder::step3p5(config, checkpoint)),
        Family::NemotronH => Box::new(NemotronH(config)),
        Family::Gemma4(gemma) => Box::new(Gemma::new(config, gemma)),
        Family::DeepseekV4(hyper) => Box::new(DeepseekV4::new(config, hyper)),
        Family::DeepseekV41(hyper) => Box::new(DeepseekV41::new(config, hyper)),
        Family::AttentionResiduals { block_size } => {
            Box::new(AttentionResiduals { config, block_size })
        }
        Family::Bert(variant) => Box::new(Encoder { config, variant }),
        Family::Mpnet(mpnet) => Box::new(Encoder { config, variant: Mpnet::new(mpnet) }),
        Family::NomicBert { type_vocab_size } => {
            Box::new(Encoder { config, variant: NomicBert { type_vocab_size } })
        }
    }
}
