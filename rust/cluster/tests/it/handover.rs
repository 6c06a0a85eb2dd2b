//! An instance that has shrunk keeps serving until a wider placement can take over.

use exo_cluster::{FileSource, Intent};

use crate::scenarios::{hosts_of, run_on};
use crate::sim::{Files, GIB, Sim, seconds};

const HOST: usize = 1;
const NEWCOMER: usize = 3;

/// Host 0 is master, and too small to run anything. The instance wants two nodes and is left with
/// `HOST`. `NEWCOMER` is down, and has never had the files.
fn shrunk() -> (Sim, Intent) {
    let mut sim = Sim::formed(&[0, 8, 8, 8]);
    sim.kill(NEWCOMER);
    let intent = run_on(&mut sim, "a/model", 2, &[HOST, 2]);
    sim.kill(2);
    sim.run(4.0);
    assert_eq!(hosts_of(&sim, &intent), [HOST]);
    (sim, intent)
}

fn assert_undisturbed(sim: &mut Sim, intent: &Intent, duration: f64) {
    let before = (sim.runner_of(HOST, &intent.instance_id), sim.launches.len());
    assert!(before.0.is_some());
    sim.run(duration);
    assert_eq!((sim.runner_of(HOST, &intent.instance_id), sim.launches.len()), before);
}

fn obstacle(sim: &Sim, intent: &Intent) -> String {
    sim.machine(HOST).replica().handovers[&intent.instance_id].obstacle.clone().unwrap()
}

/// To a host that has followed so far, and to one that knows nothing.
const CHANGES_OF_MASTER: [fn(&mut Sim); 3] = [
    |_| {},
    |sim| sim.kill(0),
    |sim| {
        sim.kill(0);
        sim.hosts[0].force_master = true;
        sim.start(0);
    },
];

#[test]
fn a_node_that_cannot_get_the_files_disturbs_nothing_until_it_has_them() {
    let cases = [
        (FileSource::None, 1024 * GIB, "Node host3 lacks the files and runs with --no-downloads"),
        (FileSource::HubOrPeers, 0, "Node host3 has too little disk space"),
        // Enough for a share by the sums, but not for the files that hold it.
        (FileSource::HubOrPeers, GIB, "Node host3 has failed to start it: the disk is full"),
    ];
    for (source, free_bytes, reason) in cases {
        let (mut sim, intent) = shrunk();
        sim.hosts[NEWCOMER].library.source = source;
        sim.hosts[NEWCOMER].library.free_bytes = free_bytes;
        sim.start(NEWCOMER);
        assert_undisturbed(&mut sim, &intent, 60.0);
        sim.check_converged();
        assert!(obstacle(&sim, &intent).contains(reason), "{}", obstacle(&sim, &intent));

        sim.pull(NEWCOMER, &intent.card);
        sim.run(6.0);
        assert_eq!(hosts_of(&sim, &intent), [HOST, NEWCOMER]);
    }
}

#[test]
fn it_serves_throughout_a_slow_download_whoever_is_master() {
    for change_master in CHANGES_OF_MASTER {
        let (mut sim, intent) = shrunk();
        sim.hosts[NEWCOMER].library.download_time = seconds(60.0);
        sim.start(NEWCOMER);
        assert_undisturbed(&mut sim, &intent, 30.0);
        change_master(&mut sim);
        assert_undisturbed(&mut sim, &intent, 30.0);
        sim.run(8.0);
        assert_eq!(hosts_of(&sim, &intent), [HOST, NEWCOMER]);
        sim.check_converged();
    }
}

#[test]
fn a_successor_that_cannot_start_gives_way_to_what_worked() {
    let faults: [fn(&mut Sim, &Intent); 2] = [
        |sim, _| sim.hosts[NEWCOMER].blocks_ranks = true,
        |sim, intent| sim.set_files(NEWCOMER, &intent.card, Files::Damaged),
    ];
    for fault in faults {
        for change_master in CHANGES_OF_MASTER {
            let (mut sim, intent) = shrunk();
            fault(&mut sim, &intent);
            sim.start(NEWCOMER);
            sim.run(10.0);
            assert!(obstacle(&sim, &intent).contains("failed to start"));
            change_master(&mut sim);
            assert_undisturbed(&mut sim, &intent, 580.0);
            // It is tried once more, and then not for twice as long.
            let launches = sim.launches.len();
            sim.run(40.0);
            assert_eq!(sim.launches.len(), launches + 3);
            assert_undisturbed(&mut sim, &intent, 1100.0);
        }
    }
}

#[test]
fn the_way_back_outlasts_a_change_of_master_at_any_moment() {
    for change_master in CHANGES_OF_MASTER {
        for tenths in 15..45 {
            let (mut sim, intent) = shrunk();
            sim.encode = false;
            sim.hosts[NEWCOMER].blocks_ranks = true;
            sim.start(NEWCOMER);
            sim.run(f64::from(tenths) / 10.0);
            change_master(&mut sim);
            sim.run(20.0);
            assert_eq!(hosts_of(&sim, &intent), [HOST], "after {tenths} tenths");
            assert_undisturbed(&mut sim, &intent, 30.0);
        }
    }
}

#[test]
fn a_repair_or_a_restart_earns_a_rejected_node_another_try() {
    let remedies: [fn(&mut Sim, &Intent); 2] = [
        |sim, intent| sim.pull(NEWCOMER, &intent.card),
        |sim, intent| {
            sim.kill(NEWCOMER);
            sim.set_files(NEWCOMER, &intent.card, Files::Intact);
            sim.start(NEWCOMER);
        },
    ];
    for remedy in remedies {
        let (mut sim, intent) = shrunk();
        sim.set_files(NEWCOMER, &intent.card, Files::Damaged);
        sim.start(NEWCOMER);
        sim.run(20.0);
        remedy(&mut sim, &intent);
        sim.run(8.0);
        assert_eq!(hosts_of(&sim, &intent), [HOST, NEWCOMER]);
        assert!(sim.machine(0).replica().handovers.is_empty());
    }
}

#[test]
fn the_survivor_serves_alone_while_a_spare_node_downloads() {
    let mut sim = Sim::formed(&[8, 8, 8]);
    let intent = run_on(&mut sim, "a/model", 2, &[0, 1]);
    sim.hosts[2].library.download_time = seconds(60.0);
    sim.kill(1);
    sim.run(3.0);
    assert_eq!(hosts_of(&sim, &intent), [0]);
    sim.run(65.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 2]);
}

#[test]
fn a_node_that_returns_gets_the_share_that_its_measured_speed_earns() {
    for (speedup, layers) in [(1, 8), (4, 15)] {
        let mut sim = Sim::formed(&[8, 8]);
        let intent = run_on(&mut sim, "a/model", 2, &[0, 1]);
        sim.kill(1);
        sim.run(4.0);
        sim.hosts[1].speed *= speedup;
        sim.start(1);
        sim.run(8.0);
        let instance = &sim.state(0).instances[&intent.instance_id];
        assert_eq!(instance.rank_on(&sim.hosts[1].id).unwrap().shard.layers().len(), layers);
    }
}

#[test]
fn a_split_has_the_same_shares_after_either_node_is_killed_and_restarted() {
    // The smaller model goes on serving on one node, and the larger has to wait.
    for (gibibytes, speedup) in [(2, 1), (2, 4), (9, 1), (9, 4)] {
        for victim in [0, 1] {
            let mut sim = Sim::formed_with(&[8, 8], |hosts| hosts[1].speed *= speedup);
            let intent = run_on(&mut sim, "a/model", gibibytes, &[0, 1]);
            let shares = |sim: &Sim| {
                let instance = &sim.state(0).instances[&intent.instance_id];
                [0, 1].map(|it| instance.rank_on(&sim.hosts[it].id).unwrap().shard.layers().len())
            };
            let before = shares(&sim);
            assert_eq!(before == [8, 8], speedup == 1, "{before:?}");
            sim.kill(victim);
            sim.run(4.0);
            sim.start(victim);
            sim.run(10.0);
            assert_eq!(shares(&sim), before, "{gibibytes} GiB, {speedup} times, host {victim}");
        }
    }
}

#[test]
fn recovery_does_not_wait_for_a_node_that_happens_to_be_joining() {
    let mut sim = Sim::formed(&[8, 8, 8]);
    let intent = run_on(&mut sim, "a/model", 2, &[0, 1]);
    sim.set_files(2, &intent.card, Files::Intact);
    sim.kill(2);
    sim.run(5.0);
    sim.start(2);
    // It is linked by now, and not measured.
    sim.run(1.6);
    sim.kill(1);
    sim.run(0.05);
    assert_eq!(sim.state(0).instances[&intent.instance_id].nodes().count(), 1);
    sim.run(10.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 2]);
}

#[test]
fn requests_are_told_to_hold_on_while_a_split_waits_for_a_speed() {
    let mut sim = Sim::formed(&[8, 8, 0]);
    let intent = run_on(&mut sim, "a/model", 9, &[0, 1]);
    sim.kill(1);
    sim.run(9.0);
    assert!(!sim.machine(2).has_newcomer());
    sim.start(1);
    sim.run(1.6);
    assert!(sim.state(2).waiting_instances.contains_key(&intent.instance_id));
    assert!(sim.machine(0).has_newcomer() && sim.machine(2).has_newcomer());
    sim.run(6.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1]);
    assert!(!sim.machine(2).has_newcomer());
}

#[test]
fn files_that_are_deleted_before_the_takeover_are_fetched_again_first() {
    let (mut sim, intent) = shrunk();
    sim.set_busy(HOST, &intent.instance_id, true);
    sim.start(NEWCOMER);
    sim.run(10.0);
    assert_eq!(sim.hosts[NEWCOMER].library.files(&intent.card.model_id), Files::Intact);
    sim.hosts[NEWCOMER].library.download_time = seconds(60.0);
    sim.set_files(NEWCOMER, &intent.card, Files::Absent);
    sim.set_busy(HOST, &intent.instance_id, false);
    assert_undisturbed(&mut sim, &intent, 55.0);
    sim.run(15.0);
    assert_eq!(hosts_of(&sim, &intent), [HOST, NEWCOMER]);
}

#[test]
fn a_rank_that_keeps_only_its_share_is_loaded_once_after_a_crash() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = run_on(&mut sim, "a/model", 2, &[0, 1]);
    sim.set_files(1, &intent.card, Files::Share);
    sim.run(1.0);
    sim.kill_runner(0, &intent.instance_id);
    sim.run(10.0);
    assert_eq!((hosts_of(&sim, &intent), sim.launches.len()), (vec![0, 1], 4));
}
