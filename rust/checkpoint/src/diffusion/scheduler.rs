//! The noise levels of flow matching with Euler steps.

use serde::Deserialize;
use serde_json::Value;

use super::family::Architecture;
use crate::keys::{Keys, Result, Size, require};

/// Other ways to space or take the steps.
const UNSUPPORTED: [&str; 6] = [
    "invert_sigmas",
    "stochastic_sampling",
    "use_beta_sigmas",
    "use_exponential_sigmas",
    "use_flow_sigmas",
    "use_karras_sigmas",
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SchedulerConfig {
    pub shift: Shift,
    /// The sigmas are stretched so that the last step starts here.
    pub terminal: Option<f64>,
}

/// How far the steps lean towards the noise: the factor on the odds of each sigma, which is `e^mu`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shift {
    Fixed(f64),
    /// `mu` is on the line through these two points.
    ByTokens {
        tokens: [usize; 2],
        mu: [f64; 2],
    },
    /// FLUX.2's fit.
    ByTokensAndSteps,
}

#[derive(Deserialize)]
struct SchedulerKeys {
    #[serde(rename = "_class_name")]
    class: Option<String>,
    time_shift_type: Option<String>,
    num_train_timesteps: Option<usize>,
    shift: Option<f64>,
    #[serde(default)]
    use_dynamic_shifting: bool,
    base_shift: Option<f64>,
    max_shift: Option<f64>,
    base_image_seq_len: Option<Size>,
    max_image_seq_len: Option<Size>,
    shift_terminal: Option<f64>,
}

impl SchedulerConfig {
    pub(super) fn parse(config: &Value, architecture: Architecture) -> Result<Self> {
        let keys: SchedulerKeys = Keys(config).read()?;
        require("_class_name", &keys.class, "FlowMatchEulerDiscreteScheduler")?;
        if let Some(key) = UNSUPPORTED.iter().find(|key| config[key] == true) {
            return Err(format!("{key} is not supported"));
        }
        if keys.num_train_timesteps.is_some_and(|count| count != 1000) {
            return Err("num_train_timesteps must be 1000".into());
        }
        let shift = if keys.use_dynamic_shifting {
            require("time_shift_type", &keys.time_shift_type, "exponential")?;
            match architecture {
                Architecture::Flux2 => Shift::ByTokensAndSteps,
                _ => keys.line()?,
            }
        } else {
            match keys.shift.unwrap_or(1.0) {
                shift @ 0.001..=1000.0 => Shift::Fixed(shift),
                other => return Err(format!("shift must be between 0.001 and 1000, not {other}")),
            }
        };
        let terminal = keys.shift_terminal.filter(|&sigma| sigma != 0.0);
        if terminal.is_some_and(|sigma| !(0.0..1.0).contains(&sigma)) {
            return Err("shift_terminal must be between 0 and 1".into());
        }
        Ok(Self { shift, terminal })
    }

    /// `steps + 1` of them, from 1 down to 0. `tokens` are the picture's own, without any input's.
    pub fn sigmas(&self, steps: u32, tokens: usize) -> Vec<f32> {
        let (count, shift) = (f64::from(steps), self.shift.factor(steps, tokens));
        let shifted = |step: u32| {
            let even = 1.0 - f64::from(step) / count;
            shift * even / (1.0 + (shift - 1.0) * even)
        };
        // A lone step starts at 1, which no stretch can move.
        let terminal = self.terminal.filter(|_| steps > 1);
        let stretch = terminal.map_or(1.0, |end| (1.0 - end) / (1.0 - shifted(steps - 1)));
        (0..steps).map(|step| (1.0 - (1.0 - shifted(step)) * stretch) as f32).chain([0.0]).collect()
    }
}

impl SchedulerKeys {
    fn line(&self) -> Result<Shift> {
        let tokens = [
            self.base_image_seq_len.map_or(256, Size::get),
            self.max_image_seq_len.map_or(4096, Size::get),
        ];
        if tokens[0] >= tokens[1] {
            return Err("max_image_seq_len must exceed base_image_seq_len".into());
        }
        let mu = [self.base_shift.unwrap_or(0.5), self.max_shift.unwrap_or(1.15)];
        let line = Shift::ByTokens { tokens, mu };
        // From the smallest picture to the largest.
        if [16, 1 << 14].iter().any(|&tokens| !(1e-6..1e6).contains(&line.factor(1, tokens))) {
            return Err("base_shift and max_shift leave no steps between noise and picture".into());
        }
        Ok(line)
    }
}

impl Shift {
    fn factor(self, steps: u32, tokens: usize) -> f64 {
        let along =
            |x: f64, [x0, x1]: [f64; 2], [y0, y1]: [f64; 2]| y0 + (y1 - y0) * (x - x0) / (x1 - x0);
        let count = tokens as f64;
        match self {
            Self::Fixed(shift) => shift,
            Self::ByTokens { tokens, mu } => along(count, tokens.map(|it| it as f64), mu).exp(),
            Self::ByTokensAndSteps => {
                // `mu` for 10 steps and for 200. Large pictures always take the latter.
                let mu = [8.738_095_24e-5 * count + 1.898_333_33, 1.6927e-4 * count + 0.456_666_66];
                let steps = if tokens > 4300 { 200 } else { steps };
                along(steps.into(), [10.0, 200.0], mu).exp()
            }
        }
    }
}
