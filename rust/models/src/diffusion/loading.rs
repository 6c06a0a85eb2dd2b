//! What one component of an image model loads from.

use exo_checkpoint::Checkpoint;
use exo_checkpoint::diffusion::{Component, Layout, Part, Pipeline};
use mlx_rs::{Array, Dtype};

use crate::error::{Error, Result};
use crate::layers::{LoadContext, Weights};
use crate::load::{Loader, float_type};
use crate::mlx::ffi;
use crate::ops::Backend;

pub(super) struct ComponentContext<'a> {
    pipeline: &'a Pipeline,
    component: Component,
    context: LoadContext,
}

impl<'a> ComponentContext<'a> {
    pub(super) fn new(pipeline: &'a Pipeline, component: Component, backend: &Backend) -> Self {
        let (checkpoint, ops) = (pipeline.checkpoint(component), backend.ops(false));
        let dtype = ops.dtype(match stored_type(&checkpoint) {
            // A VAE's activations can overflow float16.
            Dtype::Float16 if component == Component::Vae => Dtype::Bfloat16,
            stored => stored,
        });
        let loader = Loader::plain(checkpoint, backend.device(), dtype);
        Self { pipeline, component, context: LoadContext::new(loader, ops) }
    }

    /// For a component whose activations overflow float16. With such weights they are float32.
    pub(super) fn without_float16(mut self) -> Self {
        if self.context.loader.dtype == Dtype::Float16 {
            self.context.loader.dtype = Dtype::Float32;
        }
        self
    }

    /// Rounds an unquantised component to bfloat16. Quantised ones keep their scales' type.
    pub(super) fn in_bfloat16(mut self) -> Self {
        let loader = &mut self.context.loader;
        if loader.checkpoint.tensors().all(|(_, info)| float_type(info.dtype).is_some()) {
            (loader.dtype, loader.converts_matrices) = (Dtype::Bfloat16, true);
        }
        self
    }

    /// The component's tensors, under diffusers' names.
    pub(super) fn root(&self) -> Weights<'_> {
        self.context.root()
    }

    /// The kernel of the convolution at `weights`, as `[out, (time,) y, x, in]` in either layout.
    /// It has its stored type, and is not evaluated.
    pub(super) fn kernel(&self, weights: &Weights, shape: &[usize]) -> Result<Array> {
        if self.pipeline.layout(self.component) == Layout::Mflux {
            return weights.floats("weight", shape, None);
        }
        let mut stored = shape.to_vec();
        stored[1..].rotate_right(1);
        let axes: Vec<_> = [0].into_iter().chain(2..ffi::dim(shape.len())).chain([1]).collect();
        Ok(weights.floats("weight", &stored, None)?.transpose_axes(&axes)?)
    }

    /// Refuses any tensor that is unread in a part that `is_loaded`, and gives the bytes read.
    pub(super) fn finish(self, is_loaded: impl Fn(Part) -> bool) -> Result<u64> {
        let (loader, config) = (&self.context.loader, &self.pipeline.config);
        let part_of = |name: &str| match self.component {
            Component::Transformer => config.transformer.part_of(name),
            Component::TextEncoder | Component::TextEncoder2 => Some(Part::TextEncoders),
            Component::Vae => Some(Part::Vae),
        };
        let read = loader.read_log.borrow();
        let mut names = loader.checkpoint.names();
        if let Some(name) = names.find(|it| !read.has(it) && part_of(it).is_none_or(&is_loaded)) {
            return Err(Error::Tensor {
                name: format!("{name:.200} of {}", self.component.folder()),
                fault: format!(
                    "would go unread: {} has no use for it, so the pictures would be wrong",
                    config.family.name
                ),
            });
        }
        mlx_rs::memory::clear_cache()?;
        Ok(loader.bytes.get())
    }
}

/// Of its largest floats, unless they are float32 beside narrower ones.
fn stored_type(checkpoint: &Checkpoint) -> Dtype {
    let floats = checkpoint.tensors().filter_map(|(_, info)| {
        Some((info.shape.iter().product::<usize>(), float_type(info.dtype)?))
    });
    let largest = floats.max_by_key(|&(size, dtype)| (dtype != Dtype::Float32, size));
    largest.map_or(Dtype::Bfloat16, |(_, dtype)| dtype)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diffusion::tiny::{Tiny, backends, error, start};
    use crate::layers::{Embedding, Linear};

    #[test]
    fn a_kernel_is_the_same_in_both_layouts() {
        let _turn = start();
        let cases: [(_, _, &[usize]); 2] = [
            ("flux-schnell", "flux-schnell-4bit", &[128, 3, 3, 16]),
            ("qwen-image", "qwen-image-4bit", &[96, 3, 3, 3, 16]),
        ];
        for (diffusers, mflux, shape) in cases {
            let [first, second] = [diffusers, mflux].map(|name| {
                let tiny = Tiny::open(name);
                let context = ComponentContext::new(&tiny.pipeline, Component::Vae, &backends()[0]);
                context.kernel(&context.root().at("decoder.conv_in"), shape).unwrap()
            });
            assert_eq!(error(&first, &second), 0.0);
        }
    }

    #[test]
    fn a_quantised_table_is_near_its_original_on_both_paths() {
        let _turn = start();
        let tinies = [Tiny::open("flux-schnell"), Tiny::open_as("flux-schnell-4bit", "BF16")];
        let ids = tinies[0].recorded("generate").array("ids");
        for backend in backends() {
            let [plain, rounded] = tinies.each_ref().map(|tiny| {
                let context =
                    ComponentContext::new(&tiny.pipeline, Component::TextEncoder2, &backend);
                let table = Embedding::load(&context.root().at("shared"), 128, 64).unwrap();
                table.forward(&ids).unwrap()
            });
            let is_mlx = matches!(backend, Backend::Mlx { .. });
            assert_eq!(rounded.dtype(), if is_mlx { Dtype::Bfloat16 } else { Dtype::Float32 });
            // Sixteen levels span twice the largest value.
            assert!((0.01..0.14).contains(&error(&rounded, &plain)), "{backend}");
        }
    }

    #[test]
    fn an_unread_tensor_is_refused_only_in_a_loaded_part() {
        let _turn = start();
        let tiny = Tiny::open("flux-schnell");
        let load = |layers: &[(&str, [usize; 2])]| {
            let context =
                ComponentContext::new(&tiny.pipeline, Component::Transformer, &backends()[0]);
            for (name, shape) in layers {
                Linear::replicated(&context.root().at(name), *shape).unwrap();
            }
            context.finish(|part| part == Part::Output)
        };
        let output = [("proj_out", [64, 128]), ("norm_out.linear", [256, 128])];
        assert_eq!(load(&output).unwrap(), tiny.pipeline.weight_bytes(Part::Output));
        let message = load(&output[..1]).unwrap_err().to_string();
        assert!(
            message.contains("norm_out.linear.bias of transformer would go unread"),
            "{message}"
        );
    }

    #[test]
    fn the_recorded_noise_is_mlxs_for_the_seed() {
        let _turn = start();
        let recorded = Tiny::open("flux-kontext").recorded("edit");
        let geometry = recorded.geometry("");
        assert_eq!((geometry.text_tokens, geometry.tokens()), (512, 512 + 48 + 48));
        assert_eq!(recorded.conditioning("").pooled.unwrap().shape(), [1, 128]);
        assert_eq!(recorded.bytes("picture").len(), 128 * 96 * 3);
        assert_eq!(recorded.ids("pooled_ids").len(), 77);
        let key = mlx_rs::random::key(7).unwrap();
        let noise = mlx_rs::random::normal::<f32>(&[48, 64], None, None, &key).unwrap();
        assert!(error(&noise, &recorded.latents(0)) < 1e-6);
    }
}
