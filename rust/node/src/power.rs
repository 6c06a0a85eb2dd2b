//! The energy that the cluster uses during one benchmark request.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use exo_types::{NodeId, State};
use serde::Serialize;

use crate::cluster::Cluster;

/// As often as nodes publish their telemetry.
const SAMPLE_PERIOD_SECONDS: f64 = 1.0;

/// Integrates each node's power, before the first token and after it.
pub struct PowerMeter {
    cluster: Arc<Cluster>,
    began: Instant,
    log: PowerLog,
}

/// exo's `power_usage`.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PowerReport {
    elapsed_seconds: f64,
    nodes: Vec<NodePower>,
    total_energy_joules: f64,
    prefill_seconds: f64,
    prefill_energy_joules: f64,
    prefill_avg_sys_power_watts: f64,
    generation_seconds: f64,
    generation_energy_joules: f64,
    generation_avg_sys_power_watts: f64,
    total_avg_sys_power_watts: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
struct NodePower {
    node_id: NodeId,
    samples: usize,
    avg_sys_power: f64,
    prefill_energy_joules: f64,
    prefill_avg_sys_power: f64,
    generation_energy_joules: f64,
    generation_avg_sys_power: f64,
}

impl PowerMeter {
    pub(crate) fn start(cluster: Arc<Cluster>) -> Self {
        let mut meter = Self { cluster, began: Instant::now(), log: PowerLog::default() };
        meter.sample();
        meter
    }

    /// Takes a sample if one is due. To be called about once a second, or more often.
    pub fn tick(&mut self) {
        if self.began.elapsed().as_secs_f64() >= self.log.last_sample + SAMPLE_PERIOD_SECONDS {
            self.sample();
        }
    }

    /// Ends the prefill, unless it has ended already.
    pub fn mark_first_token(&mut self) {
        if self.log.first_token.is_none() {
            self.sample();
            self.log.first_token = Some(self.log.last_sample);
        }
    }

    pub fn report(&mut self) -> PowerReport {
        self.sample();
        self.log.report()
    }

    fn sample(&mut self) {
        let state = self.cluster.read(|machine| machine.observed_state());
        self.log.record(self.began.elapsed().as_secs_f64(), &state);
    }
}

/// Times are seconds since the request began.
#[derive(Default)]
struct PowerLog {
    samples: BTreeMap<NodeId, Vec<Sample>>,
    last_sample: f64,
    first_token: Option<f64>,
}

struct Sample {
    time: f64,
    watts: f64,
}

impl PowerLog {
    fn record(&mut self, time: f64, state: &State) {
        self.last_sample = time;
        for (node, system) in &state.node_system {
            let sample = Sample { time, watts: system.sys_power };
            self.samples.entry(node.clone()).or_default().push(sample);
        }
    }

    fn report(&self) -> PowerReport {
        let end = self.last_sample;
        let prefill_seconds = self.first_token.unwrap_or(end);
        let generation_seconds = end - prefill_seconds;
        let mut nodes = Vec::new();
        let mut total_prefill = 0.0;
        let mut total_generation = 0.0;
        for (node, samples) in &self.samples {
            let prefill = joules(samples, 0.0..=prefill_seconds);
            let generation = joules(samples, prefill_seconds..=end);
            total_prefill += prefill;
            total_generation += generation;
            nodes.push(NodePower {
                node_id: node.clone(),
                samples: samples.len(),
                avg_sys_power: watts(prefill + generation, end),
                prefill_energy_joules: prefill,
                prefill_avg_sys_power: watts(prefill, prefill_seconds),
                generation_energy_joules: generation,
                generation_avg_sys_power: watts(generation, generation_seconds),
            });
        }
        PowerReport {
            elapsed_seconds: end,
            nodes,
            total_energy_joules: total_prefill + total_generation,
            prefill_seconds,
            prefill_energy_joules: total_prefill,
            prefill_avg_sys_power_watts: watts(total_prefill, prefill_seconds),
            generation_seconds,
            generation_energy_joules: total_generation,
            generation_avg_sys_power_watts: watts(total_generation, generation_seconds),
            total_avg_sys_power_watts: watts(total_prefill + total_generation, end),
        }
    }
}

/// By the trapezoidal rule, over the samples within `period`.
fn joules(samples: &[Sample], period: RangeInclusive<f64>) -> f64 {
    let mut total = 0.0;
    for (before, after) in samples.iter().zip(samples.iter().skip(1)) {
        if period.contains(&before.time) && period.contains(&after.time) {
            total += (after.time - before.time) * (before.watts + after.watts) / 2.0;
        }
    }
    total
}

fn watts(joules: f64, seconds: f64) -> f64 {
    if seconds > 0.0 { joules / seconds } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use exo_types::SystemProfile;
    use serde_json::json;

    use super::*;

    /// Node `a` draws these watts, a second apart, and node `b` a steady five.
    fn log(watts: &[f64]) -> PowerLog {
        let mut log = PowerLog::default();
        for (second, &watts) in watts.iter().enumerate() {
            let mut state = State::default();
            for (node, sys_power) in [("a", watts), ("b", 5.0)] {
                let system = SystemProfile { sys_power, ..SystemProfile::default() };
                state.node_system.insert(node.into(), system);
            }
            log.record(second as f64, &state);
        }
        log
    }

    #[test]
    fn energy_is_integrated_on_each_side_of_the_first_token() {
        let log = PowerLog { first_token: Some(2.0), ..log(&[10.0, 30.0, 30.0, 50.0, 50.0]) };
        let node = |id: &str, prefill: f64, generation: f64| {
            json!({
                "node_id": id,
                "samples": 5,
                "avg_sys_power": (prefill + generation) / 4.0,
                "prefill_energy_joules": prefill,
                "prefill_avg_sys_power": prefill / 2.0,
                "generation_energy_joules": generation,
                "generation_avg_sys_power": generation / 2.0,
            })
        };
        let expected = json!({
            "elapsed_seconds": 4.0,
            "nodes": [node("a", 50.0, 90.0), node("b", 10.0, 10.0)],
            "total_energy_joules": 160.0,
            "total_avg_sys_power_watts": 40.0,
            "prefill_seconds": 2.0,
            "prefill_energy_joules": 60.0,
            "prefill_avg_sys_power_watts": 30.0,
            "generation_seconds": 2.0,
            "generation_energy_joules": 100.0,
            "generation_avg_sys_power_watts": 50.0,
        });
        assert_eq!(json!(log.report()), expected);
    }

    #[test]
    fn a_reply_without_tokens_is_all_prefill() {
        let report = log(&[10.0, 30.0]).report();
        assert_eq!((report.prefill_seconds, report.prefill_energy_joules), (1.0, 25.0));
        assert_eq!((report.generation_seconds, report.generation_avg_sys_power_watts), (0.0, 0.0));
    }
}
