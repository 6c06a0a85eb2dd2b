//! Placement goes by who can get the files, and a failed instance loads once they arrive.

use exo_cluster::{FileSource, Intent, failure};

use crate::scenarios::{hosts_of, load};
use crate::sim::{Files, GIB, Host, Sim, seconds};

/// Host 1 is four times as fast as host 0, which has the model.
fn slow_holder_and(equip: impl FnOnce(&mut Host)) -> (Sim, Intent) {
    let mut sim = Sim::formed_with(&[8, 8], |hosts| {
        hosts[1].speed *= 4;
        equip(&mut hosts[1]);
    });
    let intent = sim.intent("a/model", 2, 1);
    sim.pull(0, &intent.card);
    (sim, intent)
}

fn error_of(sim: &Sim, intent: &Intent) -> String {
    let state = sim.state(0);
    failure(state, &state.instances[&intent.instance_id]).expect("it has not failed").message
}

#[test]
fn a_faster_node_is_chosen_only_if_it_can_get_the_files() {
    let cases = [
        (FileSource::HubOrPeers, 2 * GIB, 1),
        (FileSource::Peers, 2 * GIB, 1),
        (FileSource::None, 2 * GIB, 0),
        (FileSource::HubOrPeers, GIB, 0),
    ];
    for (source, free_bytes, chosen) in cases {
        for on_demand in [false, true] {
            let (mut sim, intent) = slow_holder_and(|host| {
                host.library.source = source;
                host.library.free_bytes = free_bytes;
            });
            sim.command(0, &Intent { on_demand, ..intent.clone() });
            let placed = sim.state(0).instances[&intent.instance_id].clone();
            assert!(placed.nodes().eq([&sim.hosts[chosen].id]), "{source:?}, {free_bytes}");
            sim.run(3.0);
            assert_eq!(hosts_of(&sim, &intent), [chosen]);
        }
    }
}

#[test]
fn an_offline_node_is_not_chosen_while_no_peer_has_the_files() {
    let mut sim = Sim::formed_with(&[8, 8], |hosts| {
        hosts[1].speed *= 4;
        hosts[1].library.source = FileSource::Peers;
    });
    let intent = sim.intent("a/model", 2, 1);
    sim.command(0, &intent);
    assert!(sim.state(0).instances[&intent.instance_id].nodes().eq([&sim.hosts[0].id]));
}

#[test]
fn a_node_that_has_failed_is_passed_over_by_later_instances_and_masters() {
    let (mut sim, intent) = slow_holder_and(|_| {});
    sim.set_files(1, &intent.card, Files::Damaged);
    sim.run(1.0);
    let first = load(&mut sim, "a/model", 2);
    sim.run(4.0);
    assert_eq!((hosts_of(&sim, &first), sim.launches.len()), (vec![0], 2));

    sim.delete(0, &first);
    sim.run(2.0);
    sim.kill(0);
    sim.start(0);
    sim.run(4.0);
    let second = load(&mut sim, "a/model", 2);
    sim.run(4.0);
    assert_eq!((hosts_of(&sim, &second), sim.launches.len()), (vec![0], 3));
}

#[test]
fn an_idle_model_gives_way_before_a_failed_node_is_tried_again() {
    let (mut sim, intent) = slow_holder_and(|host| host.library.source = FileSource::None);
    sim.set_files(1, &intent.card, Files::Damaged);
    sim.run(1.0);
    let first = load(&mut sim, "a/model", 2);
    sim.run(8.0);
    let large = load(&mut sim, "a/large", 7);
    sim.run(8.0);
    assert_eq!((hosts_of(&sim, &first), hosts_of(&sim, &large)), (vec![], vec![0]));
    let launches = sim.launches.len();
    let again = load(&mut sim, "a/model", 2);
    sim.run(4.0);
    assert_eq!((hosts_of(&sim, &again), sim.launches.len()), (vec![0], launches + 1));
}

#[test]
fn a_refusal_names_the_disk_to_free_or_the_flag_to_drop() {
    let mut sim = Sim::formed_with(&[8, 8], |hosts| {
        hosts[0].library.free_bytes = GIB / 2;
        hosts[1].library.source = FileSource::None;
    });
    let intent = sim.intent("a/model", 2, 1);
    sim.command(0, &intent);
    let reason = sim.answers[&intent.command_id].clone().unwrap_err().to_string();
    for words in [
        "Cannot place a/model: too few nodes can get and load its files.",
        "Node host0 has too little disk space for its 2.0 GiB: free 1.5 GiB there",
        "Node host1 lacks the files and runs with --no-downloads",
    ] {
        assert!(reason.contains(words), "{reason}");
    }
}

type Step = fn(&mut Sim, &Intent);

#[test]
fn a_failed_instance_loads_once_the_cause_is_gone_whoever_is_master() {
    let pull: Step = |sim, intent| sim.pull(2, &intent.card);
    let fill_disk: Step = |sim, _| sim.hosts[2].library.free_bytes = 0;
    let cases: [(Step, &str, Step); 4] = [
        (|sim, intent| sim.cancel_download(2, &intent.card), "cancelled", pull),
        (|sim, intent| sim.set_files(2, &intent.card, Files::Damaged), "damaged", pull),
        (fill_disk, "disk is full", pull),
        (fill_disk, "disk is full", |sim, _| sim.hosts[2].library.free_bytes = 8 * GIB),
    ];
    for (fault, error, remedy) in cases {
        for (on_demand, loses_master) in [(false, false), (true, false), (false, true)] {
            let mut sim = Sim::formed(&[0, 0, 8]);
            sim.hosts[2].library.download_time = seconds(3.0);
            let intent = Intent { on_demand, ..sim.intent("a/model", 2, 1) };
            sim.command(0, &intent);
            sim.run(1.0);
            fault(&mut sim, &intent);
            sim.run(700.0);
            assert!(error_of(&sim, &intent).contains(error), "{}", error_of(&sim, &intent));
            if loses_master {
                sim.kill(0);
            }
            remedy(&mut sim, &intent);
            sim.run(8.0);
            assert_eq!(hosts_of(&sim, &intent), [2], "{error}");
        }
    }
}

#[test]
fn a_failed_download_moves_to_another_node_but_a_cancelled_one_does_not() {
    let cancel: Step = |sim, intent| sim.cancel_download(1, &intent.card);
    let fill_disk: Step = |sim, _| sim.hosts[1].library.free_bytes = 0;
    for (fault, hosts) in [(cancel, vec![]), (fill_disk, vec![0])] {
        let mut sim = Sim::formed_with(&[8, 8], |hosts| hosts[1].speed *= 4);
        sim.hosts[1].library.download_time = seconds(10.0);
        let intent = sim.intent("a/model", 2, 1);
        sim.command(0, &intent);
        sim.run(2.0);
        fault(&mut sim, &intent);
        sim.run(20.0);
        assert_eq!(hosts_of(&sim, &intent), hosts);
    }
}

#[test]
fn an_offline_node_is_tried_again_once_a_peer_has_the_files() {
    let mut sim = Sim::formed_with(&[0, 8], |hosts| {
        hosts.iter_mut().for_each(|host| host.library.source = FileSource::Peers);
    });
    let intent = sim.intent("a/model", 2, 1);
    sim.command(0, &intent);
    sim.run(10.0);
    assert_eq!(error_of(&sim, &intent), "offline");
    sim.pull(0, &intent.card);
    sim.run(4.0);
    assert_eq!(hosts_of(&sim, &intent), [1]);
}

#[test]
fn freeing_the_disk_does_not_resume_a_cancelled_download() {
    let mut sim = Sim::formed(&[8]);
    sim.hosts[0].library.download_time = seconds(10.0);
    let intent = sim.intent("a/model", 2, 1);
    sim.command(0, &intent);
    sim.run(2.0);
    sim.cancel_download(0, &intent.card);
    for free_bytes in [GIB, 8 * GIB] {
        sim.hosts[0].library.free_bytes = free_bytes;
        sim.run(20.0);
    }
    assert!(error_of(&sim, &intent).contains("cancelled"));
}

#[test]
fn a_failed_download_does_not_count_as_having_some_of_the_files() {
    let (mut sim, intent) = slow_holder_and(|host| host.library.source = FileSource::None);
    sim.set_files(1, &intent.card, Files::Refused);
    sim.run(1.0);
    sim.command(0, &Intent { min_nodes: 2, ..intent.clone() });
    let reason = sim.answers[&intent.command_id].clone().unwrap_err().to_string();
    assert!(reason.contains("runs with --no-downloads"), "{reason}");
}
