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
                Pooling::Mean | Pooling::MeanSqrtLen => *value + new,
                Pooling::WeightedMean => *value + new * self.rows as f64,
            };
        }
    }

    pub(super) fn finish(self) -> Vec<f32> {
        let rows = self.rows as f64;
        let divisor = match self.kind {
            Pooling::First | Pooling::Last | Pooling::Max => 1.0,
            Pooling::Mean => rows,
            Pooling::MeanSqrtLen => rows.sqrt(),
            Pooling::WeightedMean => rows * (rows + 1.0) / 2.0,
        };
        self.values.iter().map(|value| (value / divisor) as f32).collect()
    }
}

/// The values, scaled to length 1.
pub(super) fn unit_vector(values: &[f32]) -> Vec<f32> {
    let length = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    values.iter().map(|&value| (f64::from(value) / length.max(1e-30)) as f32).collect()
}
