//! That a CPU can do without any of its kernels, as it must for an operation that has none yet.

mod batches;
mod rollback;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Arc;

use exo_checkpoint::{CacheStorage, Checkpoint, HeaderEntry, ModelConfig, MoeLayout, parse_config};
use exo_kernels::{Cpu, Isa};
use mlx_rs::{Array, Dtype};
use serde::Deserialize;
use serde_json::Value;

use crate::load::{ExpertsShard, LinearShard, LinearWeights, Matrix, MlpParts, Tensors};
use crate::mlx::shaders::Noise;
use crate::mlx::shaders::emulator::start;
use crate::ops::*;
use crate::{Backend, Cache, Device, EmbeddingSettings, Model, Pooling, Result, Shard, Step, ffi};

/// A back end that has written no operation.
struct NoKernels;

impl Ops for NoKernels {}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Missing {
    /// The operations that have a cache.
    Stateful,
    Stateless,
    /// Every second stateless one that a model asks for.
    Alternate,
}

/// Our kernels, less some.
struct SomeKernels {
    kernels: Box<dyn Ops>,
    missing: Missing,
    requests: Cell<usize>,
}

impl SomeKernels {
    fn stateless(&self) -> &dyn Ops {
        let request = self.requests.replace(self.requests.get() + 1);
        match self.missing {
            Missing::Stateless => &NoKernels,
            Missing::Alternate if request % 2 == 1 => &NoKernels,
            _ => &*self.kernels,
        }
    }

    fn stateful(&self) -> &dyn Ops {
        if self.missing == Missing::Stateful { &NoKernels } else { &*self.kernels }
    }
}

macro_rules! delegate {
    ($($to:ident: $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {
        $(fn $name(&self, $($argument: $type),*) -> $output {
            self.$to().$name($($argument),*)
        })*
    };
}

impl Ops for SomeKernels {
    fn dtype(&self, stored: Dtype) -> Dtype {
        self.kernels.dtype(stored)
    }

    delegate! {
        stateless: linear(at: &Tensors, weights: LinearWeights) -> Result<Box<dyn LinearOp>>;
        stateless: embedding(at: &Tensors, table: Matrix) -> Result<Box<dyn EmbeddingOp>>;
        stateless: per_head_linear(shard: &PerHeadShard) -> Result<Box<dyn UnaryOp>>;
        stateless: rms_norm(at: &Tensors, weight: &[f32], eps: f32) -> Result<Box<dyn UnaryOp>>;
        stateless: layer_norm(at: &Tensors, terms: [&[f32]; 2], eps: f32)
            -> Result<Box<dyn UnaryOp>>;
        stateless: soft_cap(at: &Tensors, cap: f32) -> Result<Box<dyn UnaryOp>>;
        stateless: activation(at: &Tensors, kind: Activation) -> Box<dyn ActivationOp>;
        stateless: mlp(at: &Tensors, shards: &MlpParts<LinearShard>, kind: Activation)
            -> Result<Box<dyn MlpOp>>;
        stateless: router(at: &Tensors, spec: RouterSpec) -> Result<Box<dyn RouterOp>>;
        stateless: experts(at: &Tensors, shards: &MlpParts<ExpertsShard>, kind: Activation)
            -> Result<Box<dyn ExpertsOp>>;
        stateless: bidirectional_attention(shape: AttentionShape, stored: Dtype)
            -> Box<dyn BidirectionalAttentionOp>;
        stateless: hyper_connection(at: &Tensors, shape: HyperShape, matrix: Array, bias: &[f32])
            -> Result<Box<dyn HyperConnectionOp>>;
        stateful: cache_storage(dtype: Dtype) -> CacheStorage;
        stateful: attention(at: &Tensors, spec: AttentionSpec) -> Result<Box<dyn AttentionOp>>;
        stateful: block_sparse_attention(at: &Tensors, spec: BlockSparseSpec)
            -> Result<Box<dyn BlockSparseAttentionOp>>;
        stateful: latent_attention(at: &Tensors, spec: LatentSpec)
            -> Result<Box<dyn LatentAttentionOp>>;
        stateful: compressed_attention(at: &Tensors, spec: CompressedSpec)
            -> Result<Box<dyn CompressedAttentionOp>>;
        stateful: recurrent(at: &Tensors, spec: RecurrentSpec) -> Box<dyn RecurrentOp>;
    }
}

/// One of the self-test's tiny models, which between them have every operation.
#[derive(Deserialize)]
struct TinyModel {
    name: String,
    config: Value,
    /// Changes to the config that leave no choice of experts or keys to tip on a rounding.
    keep_all: BTreeMap<String, Value>,
    /// The shape, the mean, the standard deviation and the kind of each.
    tensors: BTreeMap<String, (Vec<usize>, f32, f32, String)>,
}

fn tiny_models() -> Vec<TinyModel> {
    let lines = include_str!("../../self-test/blueprints.jsonl").lines();
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

impl TinyModel {
    fn config(&self) -> ModelConfig {
        let mut config = parse_config(self.config.to_string().as_bytes()).unwrap();
        for (key, value) in &self.keep_all {
            config[key] = value.clone();
        }
        ModelConfig::parse(&config).unwrap()
    }

    fn checkpoint(&self, config: &ModelConfig) -> Checkpoint {
        let (mut entries, mut data, mut noise) = (Vec::new(), Vec::new(), Noise::default());
        for (name, (shape, mean, deviation, kind)) in &self.tensors {
            let start = data.len() as u64;
            let (dtype, shape) = if kind == "expert_ids" {
                let moe = config.moe(0).unwrap();
                assert_eq!(moe.layout, MoeLayout::DeepseekV4 { hashed: true });
                let shape = vec![config.vocab_size, moe.router.top_k];
                let ids = (0..shape[0] * shape[1]).map(|at| (at % moe.router.num_experts) as u32);
                data.extend(ids.flat_map(u32::to_le_bytes));
                (exo_checkpoint::Dtype::U32, shape)
            } else {
                let reach = deviation * 3f32.sqrt();
                let values = noise.between(mean - reach, mean + reach, shape.iter().product());
                data.extend_from_slice(bytemuck::cast_slice(&values));
                (exo_checkpoint::Dtype::F32, shape.clone())
            };
            let bytes = start..data.len() as u64;
            entries.push(HeaderEntry { name: name.clone(), dtype, shape, bytes });
        }
        Checkpoint::in_memory(entries, data)
    }

    fn load(&self, ops: Box<dyn Ops>) -> Model {
        let config = self.config();
        let pooled = EmbeddingSettings::new(Pooling::Mean);
        let embeds = config.is_encoder().then_some(pooled);
        let (checkpoint, target) = (self.checkpoint(&config), (Device::Cpu, ops));
        Model::build(&config, checkpoint, embeds, target, Shard::default(), &mut |_, _| ()).unwrap()
    }
}

/// A row of output for each token of a prompt, and then of one decode step.
fn run(model: &Model) -> Vec<Vec<f32>> {
    let steps: &[usize] = if model.info().is_encoder { &[20] } else { &[19, 1] };
    let (mut cache, mut rows) = (Cache::default(), Vec::new());
    for &count in steps {
        let tokens: Vec<_> = (0..count as u32).map(|at| 3 + 2 * at).collect();
        let mut step = Step::new(Array::from_slice(&tokens, &[ffi::dim(count)]));
        step.push(&mut cache, count);
        let mut output = model.forward(&model.embed(&step).unwrap(), &mut step).unwrap();
        if model.has_head() {
            output = model.logits(&output, &Vec::from_iter(0..count as u32)).unwrap();
        }
        let values = ffi::to_floats(&output).unwrap();
        rows.extend(values.chunks(values.len() / count).map(<[f32]>::to_vec));
    }
    rows
}

fn kernels() -> Box<dyn Ops> {
    Backend::Kernels(Arc::new(Cpu::new(Isa::best(), 1))).ops(false)
}

#[test]
fn any_operation_without_a_kernel_runs_through_mlx_among_the_others() {
    let _turn = start();
    let models = tiny_models();
    assert!(models.len() >= 17);
    mlx_rs::with_device(mlx_rs::Device::cpu(), || {
        for model in &models {
            let expected = run(&model.load(Box::new(NoKernels)));
            for missing in [Missing::Stateful, Missing::Stateless, Missing::Alternate] {
                let ops = SomeKernels { kernels: kernels(), missing, requests: Cell::new(0) };
                let found = run(&model.load(Box::new(ops)));
                assert_eq!((found.len(), expected.len()), (20, 20));
                for (found, expected) in found.iter().zip(&expected) {
                    let error: f32 = found.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
                    let size: f32 = expected.iter().map(|value| value.powi(2)).sum();
                    // Our kernels keep keys and values in float16.
                    let limit = if missing == Missing::Stateful { 1e-3 } else { 1e-2 };
                    let error = (error / size).sqrt();
                    assert!(error < limit, "{}, {missing:?}: off by {error}", model.name);
                }
            }
        }
    });
}

#[test]
#[should_panic(expected = "the cache of layer 0")]
fn a_cache_that_the_config_does_not_describe_stops_the_load() {
    struct ArraysInPlaceOfPages;
    impl Ops for ArraysInPlaceOfPages {
        fn cache_storage(&self, _: Dtype) -> CacheStorage {
            CacheStorage::Paged
        }
    }
    let _turn = start();
    tiny_models()[0].load(Box::new(ArraysInPlaceOfPages));
}
