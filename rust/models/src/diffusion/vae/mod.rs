//! The VAE between a picture's bytes and the transformer's tokens.
//!
//! Each layer goes down the picture in bands of rows. A band reads a halo from its neighbours, and
//! a group norm's statistics are those of the whole map, so bands change no result and leave no
//! seam. A band is freed once it has been read: [`VaeConfig::scratch_values`] has the bound.

mod feature_map;
mod latents;
mod network;
mod norm;
#[cfg(test)]
mod tests;
mod wiring;

use exo_checkpoint::diffusion::{Component, Pipeline, VaeConfig};
use exo_types::generation::{ImageSize, PIXELS_PER_TOKEN};
use exo_vision::{Pixels, Size};
use mlx_rs::{Array, Dtype};

use self::feature_map::FeatureMap;
use self::latents::Packing;
use self::network::{Network, Run};
use self::wiring::Wiring;
use super::Grid;
use super::loading::ComponentContext;
use crate::error::{Error, Result};
use crate::mlx::ffi;
use crate::ops::Backend;

const COLOURS: usize = 3;

pub struct Vae {
    /// Unset unless the family edits.
    encoder: Option<Network>,
    decoder: Network,
    packing: Packing,
    /// Of the activations.
    dtype: Dtype,
    band_values: usize,
    weight_bytes: u64,
}

/// A picture on its way to latents. Dropping it cancels the work.
pub struct VaeEncoding(Run);

/// Latents on their way to a picture. Dropping it cancels the work.
pub struct VaeDecoding(Run);

impl Vae {
    pub fn load(pipeline: &Pipeline, backend: &Backend) -> Result<Self> {
        let config = pipeline.vae()?;
        let context = ComponentContext::new(pipeline, Component::Vae, backend);
        let wiring = || Wiring::new(&context, config, backend);
        let encoder = pipeline.config.family.edits.as_ref().map(|_| wiring().encoder());
        Ok(Self {
            encoder: encoder.transpose()?,
            decoder: wiring().decoder()?,
            packing: Packing::load(&context.root(), config)?,
            dtype: context.root().dtype(),
            band_values: VaeConfig::BAND_VALUES,
            weight_bytes: context.finish(|_| true)?,
        })
    }

    /// As they are stored.
    pub fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }

    /// Both sides of the picture must be multiples of 16.
    pub fn start_encoding(&self, pixels: &Pixels) -> Result<VaeEncoding> {
        self.encoder()?;
        let Size { width, height } = pixels.size;
        let is_whole = |side: usize| side > 0 && side.is_multiple_of(PIXELS_PER_TOKEN as usize);
        if !is_whole(width) || !is_whole(height) || pixels.values.len() != width * height * COLOURS
        {
            return Err(Error::Vae(format!(
                "takes RGB pictures whose sides {PIXELS_PER_TOKEN} divides, not {width}x{height} \
                 in {} bytes",
                pixels.values.len()
            )));
        }
        let values: Vec<_> = pixels.values.iter().map(|&it| f32::from(it) / 127.5 - 1.0).collect();
        Ok(VaeEncoding(self.start(&values, pixels.size)?))
    }

    /// Does a short piece of the work. The last gives `[tokens, token_width]` in float32, and then
    /// `encoding` is spent.
    pub fn advance_encoding(&self, encoding: &mut VaeEncoding) -> Result<Option<Array>> {
        let Some(map) = self.encoder()?.advance(&mut encoding.0)? else { return Ok(None) };
        let values = map.bands().map(finite_values).collect::<Result<Vec<_>>>()?.concat();
        let grid = Grid { rows: map.height() / 2, columns: map.width() / 2 };
        let tokens = self.packing.pack(&values, grid);
        Ok(Some(Array::from_slice(&tokens, &ffi::dims([grid.tokens(), self.packing.width()]))))
    }

    /// `latents` are `[tokens, token_width]`, of any type of float. This waits for them.
    pub fn start_decoding(&self, latents: &Array, grid: Grid) -> Result<VaeDecoding> {
        let shape = ffi::dims([grid.tokens(), self.packing.width()]);
        if grid.tokens() == 0 || latents.shape() != shape {
            let (ImageSize { width, height }, found) = (grid.size(), latents.shape());
            return Err(Error::Vae(format!(
                "takes latents of shape {shape:?} for {width}x{height} pixels, not {found:?}"
            )));
        }
        let tokens = ffi::to_floats(latents)?;
        if !tokens.iter().all(|value| value.is_finite()) {
            return Err(Error::Vae("was given latents that are not finite".into()));
        }
        let size = Size { width: 2 * grid.columns, height: 2 * grid.rows };
        Ok(VaeDecoding(self.start(&self.packing.unpack(&tokens, grid), size)?))
    }

    /// Does a short piece of the work. The last gives the picture, and then `decoding` is spent.
    pub fn advance_decoding(&self, decoding: &mut VaeDecoding) -> Result<Option<Pixels>> {
        let Some(map) = self.decoder.advance(&mut decoding.0)? else { return Ok(None) };
        let size = Size { width: map.width(), height: map.height() };
        let mut values = Vec::with_capacity(size.width * size.height * COLOURS);
        for band in map.bands() {
            // The cast rounds down, and clamps.
            values.extend(finite_values(band)?.iter().map(|value| (value * 127.5 + 128.0) as u8));
        }
        Ok(Some(Pixels { size, values }))
    }

    fn encoder(&self) -> Result<&Network> {
        let absent = || Error::Vae("has no encoder loaded, since this model does not edit".into());
        self.encoder.as_ref().ok_or_else(absent)
    }

    /// `values` are `[y][x][channel]`.
    fn start(&self, values: &[f32], Size { width, height }: Size) -> Result<Run> {
        let shape = ffi::dims([width * height, values.len() / (width * height)]);
        let mut map = FeatureMap::new(width);
        map.push(Array::from_slice(values, &shape).as_dtype(self.dtype)?);
        Ok(Run::new(map, self.band_values))
    }
}

/// An overflow would otherwise pass for a black picture.
fn finite_values(band: &Array) -> Result<Vec<f32>> {
    let values = ffi::to_floats(band)?;
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Error::Vae(
            "gave values that are not finite; its weights may be damaged".into(),
        ));
    }
    Ok(values)
}
