//! Resampling that rounds as Pillow does, since that is what models were trained behind.

use std::f64::consts::PI;

/// Weights are fixed-point numbers with this many bits after the point.
const PRECISION: u32 = 22;
const HALF: i32 = 1 << (PRECISION - 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

/// Red, green and blue, row by row.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pixels {
    pub size: Size,
    pub values: Vec<u8>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn reach(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        match self {
            _ if x >= self.reach() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For each of `to` samples: the first of the `from` that it blends, and their weights.
    fn blends(self, from: usize, to: usize) -> Vec<(usize, Vec<i32>)> {
        let step = from as f64 / to as f64;
        // Shrinking widens the filter, so that fine detail is averaged and does not alias.
        let spread = step.max(1.0);
        let blend = |index: usize| {
            let centre = (index as f64 + 0.5) * step;
            let edge = |side: f64| (centre + side * self.reach() * spread + 0.5) as usize;
            let sources = edge(-1.0)..edge(1.0).min(from);
            let weights = sources.clone().map(|at| self.at((at as f64 + 0.5 - centre) / spread));
            let total: f64 = weights.clone().sum();
            let fixed = |weight: f64| (weight / total * f64::from(1 << PRECISION)).round() as i32;
            (sources.start, weights.map(fixed).collect())
        };
        (0..to).map(blend).collect()
    }
}

fn to_byte(sum: i32) -> u8 {
    (sum >> PRECISION).clamp(0, 255) as u8
}

impl Pixels {
    fn rows(&self) -> std::slice::ChunksExact<'_, u8> {
        self.values.chunks_exact(3 * self.size.width)
    }

    pub(crate) fn resized(self, size: Size, filter: Filter) -> Self {
        self.with_width(size.width, filter).with_height(size.height, filter)
    }

    /// As Pillow does from version 13 on: the height goes first if it loses over twice as many
    /// pixels as the width. Each pass rounds and clamps, so the order shows at sharp edges.
    pub(crate) fn resized_in_cheaper_order(self, size: Size, filter: Filter) -> Self {
        let Size { width, height } = self.size;
        if height.saturating_sub(size.height) > 2 * width.saturating_sub(size.width) {
            return self.with_height(size.height, filter).with_width(size.width, filter);
        }
        self.resized(size, filter)
    }

    fn with_width(self, width: usize, filter: Filter) -> Self {
        if width == self.size.width {
            return self;
        }
        let blends = filter.blends(self.size.width, width);
        let mut values = Vec::with_capacity(3 * width * self.size.height);
        for row in self.rows() {
            for (first, weights) in &blends {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                    for (sum, &value) in sums.iter_mut().zip(pixel) {
                        *sum += i32::from(value) * weight;
                    }
                }
                values.extend(sums.map(to_byte));
            }
        }
        Self { size: Size { width, ..self.size }, values }
    }

    fn with_height(self, height: usize, filter: Filter) -> Self {
        if height == self.size.height {
            return self;
        }
        let mut sums = vec![0; 3 * self.size.width];
        let mut values = Vec::with_capacity(sums.len() * height);
        for (first, weights) in filter.blends(self.size.height, height) {
            sums.fill(HALF);
            for (row, weight) in self.rows().skip(first).zip(weights) {
                for (sum, &value) in sums.iter_mut().zip(row) {
                    *sum += i32::from(value) * weight;
                }
            }
            values.extend(sums.iter().copied().map(to_byte));
        }
        Self { size: Size { height, ..self.size }, values }
    }

    /// The window of `size` whose corner is at `left` and `top`. Past the edges it is black.
    pub(crate) fn window(&self, left: usize, top: usize, size: Size) -> Self {
        let mut values = vec![0; 3 * size.width * size.height];
        let kept = 3 * size.width.min(self.size.width - left);
        for (to, from) in values.chunks_exact_mut(3 * size.width).zip(self.rows().skip(top)) {
            to[..kept].copy_from_slice(&from[3 * left..][..kept]);
        }
        Self { size, values }
    }
}
