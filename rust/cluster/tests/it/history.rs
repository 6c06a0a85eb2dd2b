//! Every node tells what happened, by name, whoever was lost.

use exo_cluster::{HISTORY_LENGTH, HistoryKind, HistoryLevel, Intent};

use crate::scenarios::run_on;
use crate::sim::{BROKEN, Files, Sim, seconds};

/// What the host adds to its history during `action`.
fn told(sim: &mut Sim, host: usize, action: impl FnOnce(&mut Sim)) -> Vec<String> {
    let count = sim.machine(host).history().count();
    action(sim);
    sim.machine(host).history().entries_since(count).map(|it| it.message.clone()).collect()
}

fn whole(sim: &Sim, host: usize) -> Vec<&str> {
    sim.machine(host).history().entries().map(|entry| entry.message.as_str()).collect()
}

#[test]
fn a_newcomer_does_not_take_the_others_for_new() {
    let mut sim = Sim::new(1, &[8, 8]);
    sim.hosts[0].library.download_time = seconds(1.0);
    sim.start(0);
    sim.run(10.0);
    run_on(&mut sim, "a/model", 2, &[0]);
    sim.start(1);
    sim.run(10.0);
    let (fetched, loaded) =
        ("host0 has downloaded a/model (2.0 GiB)", "a/model is loaded on host0");
    assert_eq!(whole(&sim, 0), [fetched, loaded, "host1 has joined"]);
    assert_eq!(whole(&sim, 1), ["host1 has joined host0", "the master is now host0", loaded]);
}

#[test]
fn each_way_of_leaving_is_told_apart() {
    type Leave = fn(&mut Sim, usize);
    let ways: [(Leave, _, _); 3] = [
        (Sim::shut_down, HistoryLevel::Info, "it was shut down"),
        (Sim::kill, HistoryLevel::Warning, "its connection closed, so it may have crashed"),
        (
            |sim, host| sim.split(&[host]),
            HistoryLevel::Warning,
            "it stopped answering, so it may be asleep or cut off",
        ),
    ];
    for (leave, level, how) in ways {
        // The master, or not; seen by the next master, and by a node that gets its snapshot.
        for (gone, witness) in [(0, 1), (0, 2), (1, 0), (1, 2)] {
            let mut sim = Sim::formed(&[8, 8, 8]);
            let count = sim.machine(witness).history().count();
            let mut expected = vec![format!("host{gone} has left: {how}")];
            expected.extend((gone == 0).then(|| "the master is now host1".into()));
            let news = told(&mut sim, witness, |sim| {
                leave(sim, gone);
                sim.run(10.0);
            });
            assert_eq!(news, expected);
            let entry = sim.machine(witness).history().entries_since(count).next().unwrap();
            assert_eq!((entry.kind, entry.level), (HistoryKind::NodeLeft, level));
        }
    }
}

#[test]
fn a_node_that_wakes_does_not_blame_the_others() {
    // Its connections are found closed or only silent, as the system's clocks have it.
    let ways: [fn(&mut Sim); 2] = [|sim| sim.kill(0), |sim| sim.split(&[0])];
    for lose_touch in ways {
        let mut sim = Sim::formed(&[8, 8, 8]);
        let news = told(&mut sim, 1, |sim| {
            sim.freeze(1, 60.0);
            lose_touch(sim);
            sim.run(70.0);
        });
        let own_fault = "host0 has left: this node was itself asleep or frozen, and lost touch";
        assert!(news.iter().any(|it| it.starts_with(own_fault)), "{news:#?}");
        let news = told(&mut sim, 1, |sim| {
            sim.kill(2);
            sim.run(1.0);
        });
        assert_eq!(news[0], "host2 has left: its connection closed, so it may have crashed");
    }
}

#[test]
fn a_model_that_loses_the_master_moves_or_waits() {
    for witness in [1, 2] {
        let mut sim = Sim::formed(&[8, 8, 0]);
        run_on(&mut sim, "a/small", 1, &[0, 1]);
        let large = run_on(&mut sim, "a/large", 9, &[0, 1]);
        let news = told(&mut sim, witness, |sim| {
            sim.kill(0);
            sim.run(10.0);
        });
        let count = |start: &str| news.iter().filter(|it| it.starts_with(start)).count();
        assert_eq!(count("a/small has moved from host0 and host1 to host1"), 1, "{news:#?}");
        assert_eq!(count("a/large is waiting: "), 1, "{news:#?}");
        let waiting = news.iter().find(|it| it.starts_with("a/large is waiting")).unwrap();
        assert!(waiting.contains("host0") && waiting.contains("has left"), "{waiting}");

        let news = told(&mut sim, witness, |sim| {
            sim.start(0);
            sim.run(20.0);
            sim.delete(1, &large);
            sim.run(3.0);
        });
        assert_eq!(news[0], "host0 is back");
        assert!(news.contains(&"a/large is loaded again on host0 and host1".into()), "{news:#?}");
        assert_eq!(news.last().unwrap(), "a/large is unloaded");
    }
}

#[test]
fn a_master_that_starts_from_nothing_makes_no_news_of_what_runs() {
    for witness in [1, 2, 3] {
        let mut sim = Sim::formed(&[0, 8, 8, 8]);
        sim.kill(0);
        run_on(&mut sim, "a/model", 2, &[1, 2]);
        run_on(&mut sim, "a/other", 2, &[3]);
        sim.run(5.0);
        sim.hosts[0].force_master = true;
        let news = told(&mut sim, witness, |sim| {
            sim.faults.delay = seconds(0.3);
            sim.start(0);
            sim.run(20.0);
        });
        assert_eq!(news, ["host0 is back", "the master is now host0"]);
    }
}

#[test]
fn failures_say_where_and_why() {
    let mut sim = Sim::formed(&[0, 8]);
    let intent = run_on(&mut sim, "a/model", 2, &[1]);
    let news = told(&mut sim, 0, |sim| {
        sim.kill_runner(1, &intent.instance_id);
        sim.run(5.0);
    });
    assert_eq!(news, ["a/model was interrupted: killed", "a/model is loaded again on host1"]);

    let broken = sim.intent(BROKEN, 1, 1);
    sim.set_files(1, &broken.card, Files::Intact);
    let news = told(&mut sim, 0, |sim| {
        sim.command(0, &broken);
        sim.run(20.0);
    });
    assert_eq!(news, [format!("{BROKEN} has failed on host1: bad tensor")]);
    let news = told(&mut sim, 0, |sim| {
        sim.delete(0, &broken);
        sim.run(1.0);
    });
    assert_eq!(news, [format!("{BROKEN} had failed, and is removed")]);
}

#[test]
fn an_upgrade_that_replaces_an_instance_is_no_failure() {
    for witness in [0, 1] {
        let mut sim = Sim::formed(&[0, 8]);
        let old = run_on(&mut sim, "a/model", 2, &[1]);
        let new = Intent { command_id: "upgraded".into(), ..old.clone() };
        let news = told(&mut sim, witness, |sim| {
            sim.replace(0, &old, new);
            sim.run(10.0);
        });
        assert_eq!(news, ["a/model is loaded again on host1"]);
    }
}

#[test]
fn a_failed_download_is_told_once_on_every_node() {
    for witness in [0, 1] {
        let mut sim = Sim::formed(&[0, 8]);
        sim.hosts[1].library.download_time = seconds(60.0);
        let intent = sim.intent("a/model", 2, 1);
        let news = told(&mut sim, witness, |sim| {
            sim.command(0, &intent);
            sim.run(3.0);
            sim.hosts[1].library.free_bytes = 0;
            sim.run(10.0);
        });
        let is_about_it = |it: &&String| it.starts_with("host1 could not download a/model: ");
        assert_eq!(news.iter().filter(is_about_it).count(), 1, "{news:#?}");
    }
}

#[test]
fn the_history_is_bounded() {
    let mut sim = Sim::formed(&[8, 8]);
    for _ in 0..HISTORY_LENGTH {
        sim.kill(1);
        sim.run(0.1);
        sim.start(1);
        sim.run(0.2);
    }
    assert_eq!(whole(&sim, 0).len(), HISTORY_LENGTH);
    assert_eq!(whole(&sim, 0).last(), Some(&"host1 is back"));
}

#[test]
fn nodes_of_one_host_stay_apart_when_one_has_left() {
    let mut sim = Sim::formed_with(&[8, 8], |hosts| {
        hosts.iter_mut().for_each(|host| host.name = "Studio".into());
    });
    let intent = run_on(&mut sim, "a/model", 10, &[0, 1]);
    let [gone, left] = [0, 1].map(|host| format!("Studio ({:.8})", sim.hosts[host].id));
    sim.kill(0);
    sim.run(1.0);
    let reason = &sim.state(1).waiting_instances[&intent.instance_id].reason;
    assert!(reason.starts_with(&format!("It ran on {gone}, which has left. Cannot")), "{reason}");
    assert!(reason.contains(&format!("Nodes: {left} has")), "{reason}");
    assert!(reason.contains(&format!("Node {gone} has left: start exo")), "{reason}");
    sim.run(3700.0);
    assert_eq!(sim.machine(1).names().of(&sim.hosts[1].id), "Studio");
}
