//! Random faults and commands, then calm. `EXO_SIM_SEEDS=FIRST..END` replays or widens the run,
//! and a range of one seed prints what happens.

use std::ops::Range;

use exo_cluster::timing::PASS_OVER_TRANSIENT;
use exo_cluster::{FileSource, Intent};
use rand::Rng;
use rand::seq::SliceRandom;

use crate::sim::{BROKEN, FLAKY, Faults, Files, GIB, Sim, seconds};

const SEEDS: Range<u64> = 0..300;
const STEPS: usize = 40;
const FREE_BYTES: [u64; 3] = [0, 2 * GIB, 1024 * GIB];
/// One seed in this many goes on until the nodes' failures that may pass have been forgotten.
const LONG_CALM_EVERY: u64 = 49;
/// One seed in this many passes its messages through JSON, which is ten times as slow.
const ENCODE_EVERY: u64 = 149;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("EXO_SIM_SEEDS") else { return SEEDS };
    let (first, end) = text.split_once("..").expect("EXO_SIM_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn random_step(sim: &mut Sim, intents: &mut Vec<Intent>) {
    let count = sim.hosts.len();
    let (host, other) = (sim.rng.gen_range(0..count), sim.rng.gen_range(0..count));
    let (some_intent, is_awake) = (intents.choose(&mut sim.rng).cloned(), sim.is_awake(host));
    match (sim.rng.gen_range(0..21), some_intent) {
        (0, _) => sim.kill(host),
        (1, _) => {
            sim.kill(host);
            sim.start(host);
        }
        (2, _) => {
            let duration = sim.rng.gen_range(0.5..12.0);
            sim.freeze(host, duration);
        }
        (3, _) => sim.split(&[host, other]),
        (4, _) => _ = sim.cuts.insert((host, other)),
        (5 | 6, _) => sim.cuts.clear(),
        (7..=10, _) if is_awake => {
            let models = [("a/small", 1), ("a/medium", 3), ("a/large", 9), (BROKEN, 1), (FLAKY, 1)];
            let (model, gibibytes) = *models.choose(&mut sim.rng).unwrap();
            let on_demand = sim.rng.gen_bool(0.3);
            let min_nodes = if on_demand { 1 } else { sim.rng.gen_range(1..=3) };
            let intent = Intent { on_demand, ..sim.intent(model, gibibytes, min_nodes) };
            sim.command(host, &intent);
            intents.push(intent);
        }
        (11, Some(intent)) if is_awake => sim.delete(host, &intent),
        (12, Some(intent)) if is_awake => sim.kill_runner(host, &intent.instance_id),
        (13, Some(intent)) => sim.freeze_runner(host, &intent.instance_id),
        (14, Some(intent)) if is_awake => sim.set_busy(host, &intent.instance_id, other > 0),
        (15 | 16, Some(intent)) if is_awake => random_file_step(sim, host, &intent),
        (17, _) => _ = sim.rank_cuts.insert((host, other)),
        (18, _) => sim.rank_cuts.retain(|&(from, _)| from != host),
        _ => sim.start(host),
    }
}

fn random_file_step(sim: &mut Sim, host: usize, intent: &Intent) {
    match sim.rng.gen_range(0..5) {
        0 => sim.cancel_download(host, &intent.card),
        1 => sim.set_files(host, &intent.card, Files::Damaged),
        2 => sim.hosts[host].library.free_bytes = *FREE_BYTES.choose(&mut sim.rng).unwrap(),
        _ => sim.pull(host, &intent.card),
    }
}

/// Most hosts are ordinary.
fn equip_at_random(sim: &mut Sim) {
    for host in &mut sim.hosts {
        host.library.download_time = seconds(*[0.0, 0.0, 3.0].choose(&mut sim.rng).unwrap());
        match sim.rng.gen_range(0..12) {
            0 => host.library.source = FileSource::None,
            1 => host.library.source = FileSource::Peers,
            2 => host.library.free_bytes = *FREE_BYTES.choose(&mut sim.rng).unwrap(),
            3 => host.blocks_ranks = true,
            4 => host.speed *= 4,
            _ => {}
        }
    }
}

fn simulate(seed: u64) -> Sim {
    let mut sim = Sim::new(seed, &[8, 6, 12, 4, 8][..2 + seed as usize % 4]);
    sim.encode = seed.is_multiple_of(ENCODE_EVERY);
    sim.trace = seeds() == (seed..seed + 1);
    sim.hosts[0].force_master = sim.rng.gen_bool(0.2);
    sim.faults = Faults {
        loss: sim.rng.gen_range(0.0..0.3),
        duplication: sim.rng.gen_range(0.0..0.1),
        delay: seconds(*[0.002, 0.1, 1.5].choose(&mut sim.rng).unwrap()),
        skew: true,
    };
    equip_at_random(&mut sim);
    (0..sim.hosts.len()).for_each(|host| sim.start(host));
    let mut intents = Vec::new();
    for _ in 0..STEPS {
        random_step(&mut sim, &mut intents);
        let pause = sim.rng.r#gen::<f64>().powi(3) * 6.0;
        sim.run(pause);
    }

    sim.cuts.clear();
    sim.faults = Faults { delay: seconds(0.002), skew: true, ..Faults::default() };
    // Sometimes one host never returns.
    let absent = usize::from(sim.rng.gen_bool(0.3));
    (absent..sim.hosts.len()).for_each(|host| sim.start(host));
    sim.run_until_at_rest();
    sim.check_agreement();
    if seed % LONG_CALM_EVERY == 1 {
        sim.run(2.0 * PASS_OVER_TRANSIENT.as_secs_f64());
        sim.run_until_at_rest();
        let launches = sim.launches.len();
        sim.run(2.0 * PASS_OVER_TRANSIENT.as_secs_f64());
        assert_eq!(sim.launches.len(), launches, "a model moves to and fro");
    }
    sim
}

#[test]
fn any_faults_leave_a_cluster_that_converges() {
    let fails = |&seed: &u64| std::panic::catch_unwind(|| simulate(seed).launches).is_err();
    let failed: Vec<_> = seeds().filter(fails).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// Seeds past the usual range that once failed. A change to the random steps makes them ordinary.
#[test]
fn rare_seeds_converge() {
    // An adopted successor overfills a node; a host is frozen together with its runner.
    for seed in [96_987, 53_588] {
        assert!(!simulate(seed).launches.is_empty());
    }
}

#[test]
fn a_seed_replays_exactly() {
    let (first, second) = (simulate(7), simulate(7));
    assert!(!first.launches.is_empty());
    assert_eq!((&first.launches, &first.answers), (&second.launches, &second.answers));
    assert!(first.machine(1).events().eq(second.machine(1).events()));
}
