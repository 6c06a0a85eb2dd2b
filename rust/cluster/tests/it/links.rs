//! Links between ranks that die while their nodes still hear each other.

use crate::scenarios::{hosts_of, run_on};
use crate::sim::Sim;

#[test]
fn a_dead_link_is_tried_once_and_used_again_when_it_works() {
    let mut sim = Sim::formed(&[8, 8, 8]);
    let intent = run_on(&mut sim, "a/model", 1, &[0, 1, 2]);
    sim.rank_cuts.insert((1, 2));
    sim.run(8.0);
    assert!(matches!(hosts_of(&sim, &intent)[..], [0, 1 | 2]));
    assert_eq!(sim.state(2).failed_links.len(), 1);

    let launches = sim.launches.len();
    sim.run(200.0);
    assert_eq!(sim.launches.len(), launches);
    sim.rank_cuts.clear();
    sim.run(10.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1, 2]);
    sim.check_converged();
}

#[test]
fn four_ranks_go_round_a_dead_link_in_another_order() {
    let mut sim = Sim::formed(&[8; 4]);
    let intent = run_on(&mut sim, "a/model", 1, &[0, 1, 2, 3]);
    let ranks = sim.state(0).instances[&intent.instance_id].ranks();
    let host_of = |rank: usize| sim.hosts.iter().position(|it| it.id == *ranks[rank].node).unwrap();
    let hop = (host_of(0), host_of(1));
    sim.rank_cuts.insert(hop);
    sim.run(8.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1, 2, 3]);
    sim.check_converged();
}

#[test]
fn a_large_model_outlasts_a_short_outage_which_is_shown_meanwhile() {
    let mut sim = Sim::formed(&[32, 32]);
    // Its grace is 21 s.
    let intent = run_on(&mut sim, "a/large", 40, &[0, 1]);
    let runner = sim.runner_of(0, &intent.instance_id);
    sim.rank_cuts.insert((0, 1));
    sim.run(20.0);
    assert_eq!(sim.state(1).failed_links.len(), 2);
    sim.rank_cuts.clear();
    sim.run(30.0);
    assert_eq!(sim.runner_of(0, &intent.instance_id), runner);
    sim.check_converged();

    sim.rank_cuts.insert((0, 1));
    sim.run(27.0);
    let reason = &sim.state(1).waiting_instances[&intent.instance_id].reason;
    assert!(reason.contains("cannot reach"), "{reason}");
    sim.rank_cuts.clear();
    sim.run(8.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1]);
}

#[test]
fn a_new_master_keeps_off_a_failed_link() {
    let mut sim = Sim::formed(&[1, 8, 8]);
    let intent = run_on(&mut sim, "a/model", 4, &[1, 2]);
    sim.rank_cuts.insert((1, 2));
    sim.run(15.0);
    sim.kill(0);
    sim.run(10.0);
    let launches = sim.launches.len();
    assert_eq!(sim.state(1).failed_links.len(), 2);
    sim.run(200.0);
    assert_eq!((hosts_of(&sim, &intent).len(), sim.launches.len()), (1, launches));
}

#[test]
fn a_node_that_joins_behind_a_firewall_is_used_as_soon_as_that_opens() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = run_on(&mut sim, "a/model", 1, &[0, 1]);
    sim.kill(1);
    sim.run(5.0);
    sim.rank_cuts.insert((0, 1));
    sim.start(1);
    sim.run(30.0);
    assert_eq!(hosts_of(&sim, &intent), [0]);
    assert!(!sim.state(0).failed_links.is_empty());
    sim.rank_cuts.clear();
    sim.run(10.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1]);
}
