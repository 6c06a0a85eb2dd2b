//! Instances that were loaded on demand go once they have been idle for their keep-alive.

use exo_cluster::timing::FIRST_USE_GRACE;
use exo_cluster::{HistoryKind, HistoryLevel, Intent};
use exo_types::{EventKind, KeepAlive};
use rand::Rng;

use crate::scenarios::{hosts_of, load, run_on};
use crate::sim::{Faults, Sim, seconds};

fn after(count: f64) -> KeepAlive {
    KeepAlive::For(seconds(count))
}

/// Asks host 0 for a model that is to run on these hosts.
fn load_on(sim: &mut Sim, hosts: &[usize], keep_alive: Option<KeepAlive>) -> Intent {
    let nodes = hosts.iter().map(|&host| sim.hosts[host].id.clone()).collect();
    let intent = sim.intent("a/model", 1, hosts.len());
    let intent = Intent { on_demand: true, keep_alive, nodes, ..intent };
    sim.command(0, &intent);
    sim.run(3.0);
    assert_eq!(hosts_of(sim, &intent), hosts);
    intent
}

fn leader(sim: &Sim, intent: &Intent) -> usize {
    let viewer = hosts_of(sim, intent)[0];
    let node = sim.state(viewer).instances[&intent.instance_id].ranks()[0].node;
    sim.hosts.iter().position(|host| host.id == *node).unwrap()
}

/// A request that takes no time.
fn ask(sim: &mut Sim, intent: &Intent, keep_alive: Option<KeepAlive>) {
    let host = leader(sim, intent);
    assert!(sim.begin_request(host, &intent.instance_id, keep_alive));
    sim.set_busy(host, &intent.instance_id, false);
}

#[track_caller]
fn assert_goes_in(sim: &mut Sim, intent: &Intent, count: f64) {
    sim.run(count - 0.1);
    assert!(!hosts_of(sim, intent).is_empty(), "it went early");
    sim.run(0.7);
    assert!(hosts_of(sim, intent).is_empty(), "it is still there");
}

#[test]
fn every_history_says_only_that_it_was_idle() {
    for hosts in [&[0][..], &[1], &[0, 1], &[1, 2]] {
        let mut sim = Sim::formed(&[8, 8, 8]);
        let intent = load_on(&mut sim, hosts, Some(after(5.0)));
        let counts = [0, 1, 2].map(|host| sim.machine(host).history().count());
        ask(&mut sim, &intent, None);
        assert_goes_in(&mut sim, &intent, 5.0);
        sim.run(10.0);
        for (host, count) in counts.into_iter().enumerate() {
            let news = sim.machine(host).history().entries_since(count);
            let news: Vec<_> = news.map(|it| (it.level, it.kind, it.message.as_str())).collect();
            let message = "a/model is unloaded, since it was idle";
            assert_eq!(news, [(HistoryLevel::Info, HistoryKind::ModelUnloaded, message)]);
        }
    }
}

#[test]
fn nothing_goes_unless_a_keep_alive_is_given() {
    let mut sim = Sim::formed(&[8]);
    let intent = load_on(&mut sim, &[0], None);
    ask(&mut sim, &intent, None);
    sim.run(600.0);
    assert_eq!(hosts_of(&sim, &intent), [0]);
    assert!(sim.machine(0).replica().leases.is_empty());
}

#[test]
fn each_use_starts_the_timer_again_and_the_last_keep_alive_stays() {
    let mut sim = Sim::formed(&[8, 8, 8]);
    let intent = load_on(&mut sim, &[1, 2], Some(after(5.0)));
    ask(&mut sim, &intent, Some(KeepAlive::Forever));
    sim.run(60.0);
    ask(&mut sim, &intent, Some(after(20.0)));
    let mut expiry = || {
        sim.run(15.0);
        ask(&mut sim, &intent, None);
        sim.run(0.05);
        sim.machine(0).replica().leases[&intent.instance_id].expires_at.unwrap()
    };
    let first = expiry();
    assert_eq!(expiry(), first.after(seconds(15.05)));
    assert_goes_in(&mut sim, &intent, 20.0);
    let was_idle =
        |kind: &EventKind| matches!(kind, EventKind::InstanceDeleted { was_idle: true, .. });
    assert!(sim.machine(0).events().any(|event| was_idle(&event.kind)));
    sim.run(2.0);
    sim.check_converged();
}

#[test]
fn a_nodes_setting_yields_to_the_intent_and_spares_what_was_placed() {
    let mut sim = Sim::formed_with(&[8, 8], |hosts| hosts[1].idle_unload = Some(after(4.0)));
    let placed = run_on(&mut sim, "a/placed", 1, &[1]);
    ask(&mut sim, &placed, Some(after(0.0)));
    for (keep_alive, expected) in [(None, 4.0), (Some(after(9.0)), 9.0)] {
        let intent = load_on(&mut sim, &[1], keep_alive);
        ask(&mut sim, &intent, None);
        assert_goes_in(&mut sim, &intent, expected);
    }
    sim.run(120.0);
    assert_eq!(hosts_of(&sim, &placed), [1]);
}

#[test]
fn a_keep_alive_of_zero_waits_for_the_first_request_and_for_its_end() {
    let mut sim = Sim::formed(&[8]);
    let intent = load_on(&mut sim, &[0], Some(after(0.0)));
    sim.run(FIRST_USE_GRACE.as_secs_f64() - 4.0);
    assert!(sim.begin_request(0, &intent.instance_id, None));
    sim.run(300.0);
    assert_eq!(hosts_of(&sim, &intent), [0]);
    sim.set_busy(0, &intent.instance_id, false);
    sim.run(0.6);
    assert!(sim.state(0).instances.is_empty());

    // The client that asked for this one has hung up.
    load_on(&mut sim, &[0], Some(after(0.0)));
    sim.run(FIRST_USE_GRACE.as_secs_f64() + 1.0);
    assert!(sim.state(0).instances.is_empty());
}

#[test]
fn a_change_of_master_keeps_the_deadline() {
    let mut sim = Sim::formed(&[8, 8, 8]);
    let intent = load_on(&mut sim, &[2], None);
    ask(&mut sim, &intent, Some(after(20.0)));
    sim.run(5.0);
    let lease = sim.machine(0).replica().leases[&intent.instance_id];
    sim.kill(0);
    sim.run(5.0);
    assert_eq!(sim.machine(1).replica().leases[&intent.instance_id], lease);
    assert_goes_in(&mut sim, &intent, 10.0);
}

#[test]
fn a_new_runner_has_the_keep_alive_of_the_last_request() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = load_on(&mut sim, &[1], Some(after(5.0)));
    ask(&mut sim, &intent, Some(after(50.0)));
    sim.run(1.0);
    sim.kill_runner(1, &intent.instance_id);
    sim.run(5.0);
    ask(&mut sim, &intent, None);
    assert_goes_in(&mut sim, &intent, 50.0);
}

#[test]
fn a_request_that_comes_too_late_is_not_admitted_and_loads_again() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = load_on(&mut sim, &[1], None);
    ask(&mut sim, &intent, Some(after(0.0)));
    sim.cuts.insert((1, 0));
    sim.run(1.0);
    assert_eq!(hosts_of(&sim, &intent), [1]);
    assert!(!sim.begin_request(1, &intent.instance_id, Some(KeepAlive::Forever)));
    sim.cuts.clear();
    sim.run(3.0);
    assert!(sim.state(0).instances.is_empty());
    let again = load(&mut sim, "a/model", 1);
    sim.run(3.0);
    assert_eq!(hosts_of(&sim, &again).len(), 1);
}

/// Requests come at about the deadline, while reports are lost and late and the master changes.
#[test]
fn no_timer_cuts_a_request_that_was_admitted() {
    let (mut num_admitted, mut num_too_late) = (0, 0);
    for seed in 0..60 {
        let mut sim = Sim::new(seed, &[8, 8, 8]);
        for host in 0..3 {
            sim.start(host);
            sim.run(0.01);
        }
        sim.run(4.0);
        let mut intent = load_on(&mut sim, &[2], Some(after(1.0)));
        for _ in 0..10 {
            let id = intent.instance_id.clone();
            sim.faults = Faults { loss: 0.02, duplication: 0.1, delay: seconds(0.5), skew: true };
            let runner = sim.runner_of(2, &id);
            if sim.begin_request(2, &id, None) {
                num_admitted += 1;
                if sim.rng.gen_bool(0.2) {
                    let host = sim.rng.gen_range(0..2);
                    sim.kill(host);
                    sim.start(host);
                }
                let [reply, pause] = [4.0, 2.0].map(|most| sim.rng.gen_range(0.0..most));
                sim.run(reply);
                assert_eq!(sim.runner_of(2, &id), runner, "seed {seed}: a reply was cut");
                sim.set_busy(2, &id, false);
                sim.run(pause);
            } else {
                num_too_late += usize::from(runner.is_some());
                sim.faults = Faults { delay: seconds(0.002), ..Faults::default() };
                sim.run(5.0);
                assert!(!sim.state(0).instances.contains_key(&id), "seed {seed}: it stays");
                intent = load_on(&mut sim, &[2], Some(after(1.0)));
            }
        }
        sim.faults = Faults { delay: seconds(0.002), ..Faults::default() };
        sim.run(FIRST_USE_GRACE.as_secs_f64() + 5.0);
        assert!(sim.state(0).instances.is_empty(), "seed {seed}");
        sim.check_agreement();
    }
    assert!(num_admitted > 200 && num_too_late > 10, "{num_admitted}, {num_too_late}");
}
