//! How streams, long prompts and short ones share time. `--nocapture` shows the figures.

use exo_types::runner::RequestId;

use super::timed::{DEVICES, Device, LARGE_EXPERTS, Simulation};
use crate::scheduler::Job;

const LONG: RequestId = 100;
const SHORT: RequestId = 200;
const ENDLESS: usize = 1 << 20;

/// Every device, alone and as a pipeline, on a steady machine and on a noisy one.
fn setups() -> impl Iterator<Item = (String, Device, Simulation)> {
    let variants = [(1, 0.0), (1, 0.3), (2, 0.0), (4, 0.3)];
    DEVICES.into_iter().flat_map(move |device| {
        variants.map(|(stages, noise)| {
            let mut simulation = Simulation::new(device, stages);
            simulation.noise = noise;
            (format!("{}, {stages} stages, noise {noise}", device.name), device, simulation)
        })
    })
}

/// Starts the streams, and gives the tokens a second of the first.
fn start_streams(simulation: &mut Simulation, count: u64) -> f64 {
    for id in 0..count {
        simulation.submit(id, 30, ENDLESS);
    }
    simulation.run_until(|it| it.tokens.get(&0).is_some_and(|times| times.len() >= 100));
    let times = &simulation.tokens[&0];
    50.0 / (times[99] - times[49])
}

/// The tokens a second of a stream since a time, and its longest gap.
fn speed_since(simulation: &Simulation, id: RequestId, since: f64) -> (f64, f64) {
    let times = &simulation.tokens[&id];
    let times = &times[times.partition_point(|&time| time <= since) - 1..];
    let gap = times.windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
    ((times.len() - 1) as f64 / (simulation.now - since), gap)
}

#[test]
fn streams_keep_their_share_while_a_prompt_gets_the_rest() {
    for num_streams in [1, 5] {
        for (name, device, mut simulation) in setups() {
            let speed = start_streams(&mut simulation, num_streams);
            let began = simulation.now;
            simulation.submit(LONG, 2000, 1);
            let slowdown = (simulation.first_token(LONG) - began) / device.best_seconds(2000);
            let (kept, gap) = speed_since(&simulation, 0, began);
            let share = kept / speed;
            println!("{name}, {num_streams}: share {share:.2}, gap {gap:.2}, prompt {slowdown:.2}");
            for id in 0..num_streams {
                let (kept, gap) = speed_since(&simulation, id, began);
                assert!(kept / speed > 0.38, "{name}: {kept} of {speed} tokens a second");
                assert!(gap < 0.55, "{name}: a gap of {gap} s");
            }
            // Experts need chunks that are longer than a stream may wait.
            let limit = if device.name.contains("experts") { 4.0 } else { 2.2 };
            assert!(slowdown < limit, "{name}: the prompt took {slowdown} times as long");
        }
    }
}

#[test]
fn a_stream_keeps_its_share_where_attention_dominates() {
    for (name, _, mut simulation) in setups() {
        simulation.submit(LONG, 30_000, 1);
        simulation.run_until(|it| it.num_computed.get(&LONG).is_some_and(|&at| at > 22_000));
        // The stream begins in the middle of the prompt, so its speed alone was never measured.
        simulation.submit(0, 30, ENDLESS);
        simulation.run_until(|it| it.tokens.get(&0).is_some_and(|times| times.len() >= 2));
        let began = simulation.now;
        simulation.first_token(LONG);
        let (kept, gap) = speed_since(&simulation, 0, began);
        let ended = simulation.now;
        simulation.run_until(|it| it.now > ended + 5.0);
        let (speed, _) = speed_since(&simulation, 0, ended);
        println!("{name}: share {:.2}, gap {gap:.2}", kept / speed);
        assert!(kept / speed > 0.38, "{name}: {kept} of {speed} tokens a second");
        assert!(gap < 0.55, "{name}: a gap of {gap} s");
    }
}

#[test]
fn a_lone_prompt_loses_little_to_short_chunks() {
    for tokens in [500, 2000, 30_000] {
        for (name, device, mut simulation) in setups() {
            // A runner's first prompt takes a few more steps, which find the size.
            simulation.submit(SHORT, 300, 1);
            let began = simulation.first_token(SHORT);
            simulation.submit(LONG, tokens, 1);
            let slowdown = (simulation.first_token(LONG) - began) / device.best_seconds(tokens);
            println!("{name}, {tokens}: prompt {slowdown:.2}");
            let is_pipeline = simulation.scheduler.limits().pipeline_stages > 1;
            let limit = if is_pipeline && tokens > 500 { 0.8 } else { 1.3 };
            assert!(slowdown < limit, "{name}: {tokens} tokens took {slowdown} times as long");
        }
    }
}

#[test]
fn a_slow_model_reads_a_prompt_as_fast_before_its_first_reply_as_after() {
    let [before, after] = [1, 20].map(|reply_tokens| {
        let mut simulation = Simulation::new(LARGE_EXPERTS, 1);
        simulation.submit(SHORT, 2, reply_tokens);
        while simulation.turn() {}
        let began = simulation.now;
        simulation.submit(LONG, 30_000, 1);
        simulation.first_token(LONG) - began
    });
    assert!(before < 1.05 * after, "{before} s against {after} s");
}

#[test]
fn a_short_request_waits_for_one_chunk_however_many_long_prompts_are_queued() {
    for num_prompts in [1, 20] {
        for (name, _, mut simulation) in setups() {
            for id in LONG..LONG + num_prompts {
                simulation.submit(id, 30_000, 1);
            }
            let mut waits = Vec::new();
            for (id, depth) in (SHORT..).zip((500..28_000).step_by(1500)) {
                simulation.run_until(|it| it.num_computed.get(&LONG).is_some_and(|&at| at > depth));
                // Just after a chunk has begun.
                let asked = simulation.now + 1e-6;
                simulation.submit_at(asked, id, 30, 1);
                waits.push(simulation.first_token(id) - asked);
            }
            waits.sort_by(f64::total_cmp);
            let (median, longest) = (waits[waits.len() / 2], waits[waits.len() - 1]);
            println!("{name}, {num_prompts}: wait {median:.2}, longest {longest:.2}");
            assert!(median < 1.0 && longest < 2.5, "{name}: waits of {waits:?}");
        }
    }
}

#[test]
fn noise_does_not_lead_to_long_chunks_where_short_ones_are_as_fast() {
    let mut simulation = Simulation::new(DEVICES[0], 1);
    simulation.noise = 0.3;
    simulation.submit(LONG, 30_000, 1);
    let mut longest = 0.0;
    while !simulation.tokens.contains_key(&LONG) {
        let began = simulation.now;
        simulation.turn();
        longest = f64::max(longest, simulation.now - began);
    }
    assert!(longest < 2.0, "a chunk of {longest} s");
}

#[test]
fn a_short_request_passes_a_long_one_that_waits_for_memory_but_not_for_ever() {
    let mut simulation = Simulation::new(DEVICES[0], 1);
    let mut limits = simulation.scheduler.limits().clone();
    limits.capacities[0].bytes = 3010;
    simulation.scheduler.set_limits(limits);
    simulation.submit(LONG, 2000, 1);
    simulation.submit(LONG + 1, 3000, 1);
    for id in SHORT..SHORT + 200 {
        simulation.submit_at(1.0 + (id - SHORT) as f64, id, 30, 40);
    }
    assert!(simulation.first_token(SHORT) < 2.5);
    assert!(simulation.first_token(LONG + 1) < 150.0);
}

#[test]
fn a_long_prompt_that_another_has_cached_meanwhile_no_longer_waits_as_long() {
    let mut simulation = Simulation::new(DEVICES[0], 1);
    let sharing =
        |id, length| Job { use_prefix_cache: true, ..Job::plain(id, vec![2; length], length + 1) };
    // These take every place for long prompts, and the last of them takes the next free one too.
    for (id, length) in (LONG..).zip([30_000, 30_000, 30_000, 1000]) {
        simulation.submit(id, length, 1);
    }
    simulation.turn();
    simulation.scheduler.submit(sharing(SHORT, 2000));
    simulation.scheduler.submit(Job::plain(LONG + 4, vec![1; 30_000], 30_001));
    simulation.scheduler.submit(sharing(SHORT + 1, 2020));
    let cached = simulation.first_token(SHORT);
    assert!(simulation.first_token(SHORT + 1) - cached < 3.0);
}

#[test]
fn endless_short_prompts_do_not_starve_a_long_one() {
    let mut simulation = Simulation::new(DEVICES[0], 1);
    simulation.submit(LONG, 2000, 1);
    for id in SHORT..SHORT + 2000 {
        simulation.submit(id, 100, 1);
    }
    let seconds = simulation.first_token(LONG);
    assert!(seconds < 6.0 * DEVICES[0].best_seconds(2000), "{seconds} s");
}

#[test]
fn a_stream_whose_mask_is_always_late_keeps_its_share() {
    let mut simulation = Simulation::new(DEVICES[0], 1);
    let speed = start_streams(&mut simulation, 1);
    let began = simulation.now;
    simulation.submit(LONG, 2000, 1);
    while !simulation.tokens.contains_key(&LONG) {
        let num_tokens = simulation.tokens[&0].len();
        simulation.scheduler.set_awaiting_mask(vec![0]);
        simulation.turn();
        simulation.now += 0.001;
        simulation.scheduler.set_awaiting_mask(Vec::new());
        simulation.run_until(|it| it.tokens[&0].len() > num_tokens);
    }
    let (kept, _) = speed_since(&simulation, 0, began);
    assert!(kept / speed > 0.38, "{kept} of {speed} tokens a second");
}
