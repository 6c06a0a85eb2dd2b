//! Chooses each token's experts, and their weights.

use std::sync::Arc;

use exo_hub::checkpoint::Dtype as StoredType;
use exo_kernels::{Choice, Routing, Score};
use mlx_rs::ops::indexing::topk_axis;
use mlx_rs::{Array, Dtype, ops};

use super::linear::PackedLinear;
use super::{Linear, Split};
use crate::weights::Weights;
use crate::{Error, Result, ffi};

/// Both are `[rows, chosen]`.
pub(crate) struct Choices {
    /// Of `u32`, which our kernels carry in the bits of a float.
    pub(crate) experts: Array,
    /// Of `f32`, or on MLX's operations perhaps of the activations' type.
    pub(crate) weights: Array,
}

/// Every rank has all of it.
pub(crate) struct Router {
    projection: Linear,
    routing: Routing,
    correction: Option<PerExpert>,
    scales: Option<PerExpert>,
    /// `[vocabulary, chosen]` of `u32`: the experts of each token, where the scores only weigh them.
    table: Option<Array>,
    in_float32: bool,
}

/// A float32 for each expert, for either back end.
struct PerExpert {
    array: Array,
    values: Arc<[f32]>,
}

impl Router {
    pub(crate) fn load(weights: &Weights, width: usize, routing: Routing) -> Result<Self> {
        let Routing { experts, chosen, groups, kept_groups, .. } = routing;
        if !experts.is_multiple_of(groups) || kept_groups > groups {
            return Err(Error::Config(format!(
                "{experts} experts cannot form {groups} equal groups of which {kept_groups} are kept"
            )));
        }
        let available = experts / groups * kept_groups;
        if chosen > available {
            return Err(Error::Config(format!(
                "a token cannot choose {chosen} of {available} experts"
            )));
        }
        let projection = Linear::load(weights, [experts, width], false, Split::Whole)?;
        Ok(Self {
            projection,
            routing,
            correction: None,
            scales: None,
            table: None,
            in_float32: false,
        })
    }

    fn per_expert(&self, weights: &Weights, name: &str) -> Result<Option<PerExpert>> {
        let array =
            weights.floats(name, &[self.routing.experts], None)?.as_dtype(Dtype::Float32)?;
        Ok(Some(PerExpert { values: ffi::to_floats(&array)?.into(), array }))
    }

    /// Adds the tensor `name` to the scores for choosing, but not to the weights.
    pub(crate) fn with_correction(self, weights: &Weights, name: &str) -> Result<Self> {
        let correction = self.per_expert(weights, name)?;
        // Under this name, the projection has taken the tensor for its own.
        let projection =
            if name == "bias" { self.projection.without_bias() } else { self.projection };
        Ok(Self { projection, correction, ..self })
    }

    /// Takes the experts from the tensor `name`, by the token that [`Self::choose_for`] is given.
    pub(crate) fn with_table(self, weights: &Weights, name: &str) -> Result<Self> {
        let dtype = match weights.info(name)?.dtype {
            StoredType::I64 => Dtype::Int64,
            StoredType::I32 => Dtype::Int32,
            StoredType::U32 => Dtype::Uint32,
            found => return Err(weights.fault(name, format!("has type {found}, not I64 or I32"))),
        };
        let shape = [weights.config().size("vocab_size")?, self.routing.chosen];
        let table = weights.read(name, &shape, None, dtype)?.as_dtype(Dtype::Int64)?;
        ffi::evaluate([&table])?;
        let known = 0..self.routing.experts as i64;
        if let Some(expert) = table.as_slice::<i64>().iter().find(|expert| !known.contains(expert))
        {
            return Err(weights.fault(name, format!("names expert {expert}, of {}", known.end)));
        }
        let table = table.as_dtype(Dtype::Uint32)?;
        ffi::evaluate([&table])?;
        Ok(Self { table: Some(table), ..self })
    }

    /// Multiplies each expert's weight by its entry in the tensor `name`.
    pub(crate) fn with_expert_scales(self, weights: &Weights, name: &str) -> Result<Self> {
        Ok(Self { scales: self.per_expert(weights, name)?, ..self })
    }

    /// Keeps the logits from being rounded to the type of the activations.
    pub(crate) fn in_float32(self) -> Self {
        Self { in_float32: true, ..self }
    }

    pub(crate) fn choose(&self, input: &Array) -> Result<Choices> {
        self.route(input, None)
    }

    pub(crate) fn choose_for(&self, input: &Array, tokens: &Array) -> Result<Choices> {
        self.route(input, self.table.as_ref().map(|table| table.take_axis(tokens, 0)).transpose()?)
    }

    /// Only weighs the experts if they are `given`.
    fn route(&self, input: &Array, given: Option<Array>) -> Result<Choices> {
        match self.projection.packed() {
            Some(projection) => self.with_kernels(projection, input, given),
            None if self.in_float32 => self.with_mlx(&input.as_dtype(Dtype::Float32)?, given),
            None => self.with_mlx(input, given),
        }
    }

    fn with_kernels(
        &self,
        projection: PackedLinear,
        input: &Array,
        given: Option<Array>,
    ) -> Result<Choices> {
        let inputs: Vec<_> = [input].into_iter().chain(&given).collect();
        let (routing, rows) = (self.routing, input.dim(0) as usize);
        let [correction, scales] = [&self.correction, &self.scales]
            .map(|table| table.as_ref().map(|table| Arc::clone(&table.values)));
        let outputs =
            ffi::kernel(&inputs, &[[rows, routing.chosen]; 2], move |inputs, outputs| {
                let (cpu, logits) = (&projection.cpu, &mut vec![0.0; rows * routing.experts]);
                cpu.multiply(inputs[0], &mut [projection.product(None, logits)]);
                let choices = match inputs.get(1) {
                    Some(given) => {
                        routing.weigh(logits, given.iter().map(|bits| bits.to_bits() as usize))
                    }
                    None => cpu.route(&routing, logits, correction.as_deref()),
                };
                for (at, Choice { expert, weight }) in choices.into_iter().enumerate() {
                    outputs[0][at] = f32::from_bits(expert as u32);
                    outputs[1][at] = weight * scales.as_ref().map_or(1.0, |scales| scales[expert]);
                }
            })?;
        let [experts, weights] = outputs.try_into().expect("two outputs");
        Ok(Choices { experts, weights })
    }

    fn with_mlx(&self, input: &Array, given: Option<Array>) -> Result<Choices> {
        let Routing { score, normalize, scale, groups, .. } = self.routing;
        let logits = self.projection.forward(input)?;
        let ranked_by_logit = self.correction.is_none() && groups == 1;
        let (experts, mut weights) = if score == Score::Softmax && normalize && ranked_by_logit {
            // The same weights in fewer operations, since the other experts cancel out.
            let experts = given.map_or_else(|| self.best(&logits), Ok)?;
            let weights = ops::softmax_axis(logits.take_along_axis(&experts, 1)?, 1, true)?;
            (experts, weights)
        } else {
            self.by_score(&logits.as_dtype(Dtype::Float32)?, given)?
        };
        if scale != 1.0 {
            weights = weights.multiply(Array::from_f32(scale))?;
        }
        if let Some(scales) = &self.scales {
            weights = weights.multiply(scales.array.take_axis(&experts, 0)?)?;
        }
        Ok(Choices { experts, weights })
    }

    fn by_score(&self, logits: &Array, given: Option<Array>) -> Result<(Array, Array)> {
        let scores = match self.routing.score {
            Score::Softmax => ops::softmax_axis(logits, 1, true)?,
            Score::Sigmoid => ops::sigmoid(logits)?,
            Score::SqrtSoftplus => ops::logaddexp(logits, Array::from_f32(0.0))?.sqrt()?,
        };
        let experts = given.map_or_else(|| self.best(&scores), Ok)?;
        let mut weights = scores.take_along_axis(&experts, 1)?;
        if self.routing.normalize {
            weights = weights.divide(weights.sum_axis(1, true)?.add(Array::from_f32(1e-20))?)?;
        }
        Ok((experts, weights))
    }

    fn best(&self, scores: &Array) -> Result<Array> {
        let Routing { experts, chosen, groups, kept_groups, .. } = self.routing;
        let mut merits = match &self.correction {
            Some(correction) => scores.add(&correction.array)?,
            None => scores.clone(),
        };
        if kept_groups < groups {
            merits = within_best_groups(&merits, groups, kept_groups)?;
        }
        let order = ops::argpartition_axis(&merits, -ffi::dim(chosen), 1)?;
        ffi::narrow(&order, 1, experts - chosen..experts)
    }
}

/// Rules out the experts of all but the `kept` groups whose best two have the highest sum.
fn within_best_groups(merits: &Array, groups: usize, kept: usize) -> Result<Array> {
    let grouped = merits.reshape(&[merits.dim(0), ffi::dim(groups), -1])?;
    let best_two = topk_axis(&grouped, grouped.dim(2).min(2), 2)?.sum_axis(2, true)?;
    let order = ops::argpartition_axis(&best_two, -ffi::dim(kept), 1)?;
    let dropped = ffi::narrow(&order, 1, 0..groups - kept)?;
    Ok(grouped.put_along_axis(dropped, Array::from_f32(f32::MIN), 1)?.reshape(merits.shape())?)
}
