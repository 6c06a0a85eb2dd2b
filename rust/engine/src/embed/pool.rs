//! Makes one vector of a text's rows, as they arrive.

use exo_models::Pooling;

pub(super) struct Pool {
    kind: Pooling,
    rows: usize,
    values: Vec<f64>,
}

impl Pool {
    pub(super) fn new(kind: Pooling) -> Self {
        Self { kind, rows: 0, values: Vec::new() }
    }

    pub(super) fn add(&mut self, row: &[f32]) {
        self.rows += 1;
        self.values.resize(row.len(), 0.0);
        for (value, &new) in self.values.iter_mut().zip(row) {
            let new = f64::from(new);
            *value = match self.kind {
                _ if self.rows == 1 || new.is_nan() => new,
                Pooling::First => *value,
                Pooling::Last => new,
                Pooling::Max => {
                    if new > *value {
                        new
                    } else {
                        *value
                    }
                }
                Pooling::Mean => *value + new,
                Pooling::WeightedMean => *value + new * self.rows as f64,
            };
        }
    }

    /// The first `dimensions` values, scaled to length 1. Unset if they are not numbers.
    pub(super) fn unit_vector(mut self, dimensions: usize) -> Option<Vec<f32>> {
        self.values.truncate(dimensions);
        let length = self.values.iter().map(|value| value * value).sum::<f64>().sqrt();
        let scaled = self.values.iter().map(|value| (value / length.max(1e-30)) as f32);
        length.is_finite().then(|| scaled.collect())
    }
}
