//! One promise each, on a network that loses nothing.

use exo_cluster::{Intent, Refusal, failure};

use crate::sim::{BROKEN, FLAKY, Sim};

/// Places a model on exactly these hosts, and waits for it to be ready.
pub fn run_on(sim: &mut Sim, model: &str, gibibytes: u64, hosts: &[usize]) -> Intent {
    let nodes = hosts.iter().map(|&host| sim.hosts[host].id.clone()).collect();
    let intent = Intent { nodes, ..sim.intent(model, gibibytes, hosts.len()) };
    sim.command(hosts[0], &intent);
    sim.run(3.0);
    assert_eq!(hosts_of(sim, &intent), hosts);
    intent
}

/// The hosts on which it really runs.
pub fn hosts_of(sim: &Sim, intent: &Intent) -> Vec<usize> {
    let runs = |&host: &usize| sim.runner_of(host, &intent.instance_id).is_some();
    (0..sim.hosts.len()).filter(runs).collect()
}

pub fn load(sim: &mut Sim, model: &str, gibibytes: u64) -> Intent {
    let intent = Intent { on_demand: true, ..sim.intent(model, gibibytes, 1) };
    sim.command(0, &intent);
    intent
}

#[test]
fn a_lone_node_answers_a_command_before_any_time_has_passed() {
    let mut sim = Sim::new(1, &[8]);
    sim.start(0);
    let intent = sim.intent("a/model", 1, 1);
    sim.command(0, &intent);
    assert_eq!(sim.answers[&intent.command_id], Ok(intent.instance_id));
}

#[test]
fn an_early_command_waits_for_peers_and_an_impossible_one_is_refused() {
    let mut sim = Sim::new(1, &[8, 8]);
    sim.start(0);
    let (early, huge) = (sim.intent("a/model", 1, 2), sim.intent("a/huge", 99, 1));
    sim.command(0, &early);
    sim.run(0.5);
    sim.start(1);
    sim.command(1, &huge);
    sim.run(5.0);
    assert_eq!(hosts_of(&sim, &early), [0, 1]);
    let Err(Refusal::Impossible(reason)) = &sim.answers[&huge.command_id] else { panic!() };
    assert!(reason.contains("not enough memory"), "{reason}");
}

#[test]
fn sixteen_nodes_follow_the_oldest_unless_one_is_forced() {
    let mut sim = Sim::formed(&[8; 16]);
    sim.check_converged();
    assert_eq!(sim.machine(15).master(), &sim.hosts[0].id);
    sim.kill(9);
    sim.hosts[9].force_master = true;
    sim.start(9);
    sim.run(4.0);
    sim.check_converged();
    assert_eq!(sim.machine(0).master(), &sim.hosts[9].id);
}

#[test]
fn a_wrong_clock_never_makes_a_newcomer_master() {
    for days in [-1.0, 0.0, 1.0] {
        for wrong in 0..3 {
            let mut sim = Sim::formed_with(&[8, 8, 8], |hosts| hosts[wrong].clock_error = days);
            // Each master in turn restarts, and so goes to the back.
            for master in [0, 1, 2, 0] {
                let restarted = (master + 2) % 3;
                sim.kill(restarted);
                sim.start(restarted);
                for _ in 0..2000 {
                    sim.run(0.001);
                    assert_eq!(sim.machine(master).master(), &sim.hosts[master].id);
                }
                assert_eq!(sim.machine(restarted).master(), &sim.hosts[master].id);
                sim.kill(master);
                sim.run(1.0);
                sim.start(master);
                sim.run(1.0);
            }
        }
    }
}

#[test]
fn a_refusal_names_the_least_that_must_be_stopped() {
    let mut sim = Sim::formed(&[12]);
    for (model, gibibytes) in [("a/large", 5), ("a/medium", 3), ("a/small", 1)] {
        run_on(&mut sim, model, gibibytes, &[0]);
    }
    let cases = [
        (3, "To make room, run `exo stop a/small`."),
        (5, "To make room, run `exo stop a/medium`."),
        (10, "To make room, run `exo stop a/large` and `exo stop a/medium`."),
        (13, "for other instances)."),
    ];
    for (gibibytes, ending) in cases {
        let intent = sim.intent("a/new", gibibytes, 1);
        sim.command(0, &intent);
        let reason = sim.answers[&intent.command_id].clone().unwrap_err().to_string();
        assert!(reason.ends_with(ending), "{reason}");
    }
}

#[test]
fn losing_the_master_in_any_way_disturbs_only_its_own_instances() {
    let faults: [fn(&mut Sim); 3] =
        [|sim| sim.kill(0), |sim| sim.freeze(0, 9.0), |sim| sim.split(&[0])];
    for fault in faults {
        let mut sim = Sim::formed(&[8, 8, 8]);
        let bystander = run_on(&mut sim, "a/bystander", 1, &[1, 2]);
        let victim = run_on(&mut sim, "a/victim", 1, &[0]);
        let runner = sim.runner_of(1, &bystander.instance_id);
        sim.set_busy(1, &bystander.instance_id, true);

        fault(&mut sim);
        sim.run(8.0);
        assert_eq!(sim.machine(2).master(), &sim.hosts[1].id);
        assert!(sim.state(2).is_serving(&sim.state(2).instances[&victim.instance_id]));
        assert!(hosts_of(&sim, &victim).iter().any(|&host| host != 0));

        sim.cuts.clear();
        sim.start(0);
        sim.run(15.0);
        sim.check_converged();
        assert_eq!(sim.runner_of(1, &bystander.instance_id), runner);
    }
}

#[test]
fn an_instance_shrinks_to_what_is_left_and_grows_back_when_idle() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = run_on(&mut sim, "a/model", 2, &[0, 1]);
    sim.kill(1);
    sim.run(3.0);
    assert_eq!(hosts_of(&sim, &intent), [0]);
    sim.set_busy(0, &intent.instance_id, true);
    sim.start(1);
    sim.run(10.0);
    assert_eq!(hosts_of(&sim, &intent), [0]);
    sim.set_busy(0, &intent.instance_id, false);
    sim.run(8.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1]);
}

#[test]
fn an_instance_that_no_longer_fits_waits_visibly() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = run_on(&mut sim, "a/model", 10, &[0, 1]);
    sim.kill(0);
    sim.run(1.0);
    let reason = &sim.state(1).waiting_instances[&intent.instance_id].reason;
    assert!(reason.contains("not enough memory"), "{reason}");
    assert!(reason.contains("Node host0 has left: start exo there again"), "{reason}");
    sim.start(0);
    sim.run(5.0);
    assert_eq!(hosts_of(&sim, &intent), [0, 1]);
}

#[test]
fn a_large_model_rides_out_a_blip_but_not_a_closed_connection() {
    let mut sim = Sim::formed(&[256, 256]);
    let intent = run_on(&mut sim, "a/model", 400, &[0, 1]);
    sim.split(&[1]);
    sim.run(60.0);
    sim.cuts.clear();
    sim.run(5.0);
    sim.check_converged();
    assert_eq!(sim.launches.len(), 2);
    sim.kill(1);
    sim.run(0.1);
    assert!(sim.state(0).waiting_instances.contains_key(&intent.instance_id));
}

#[test]
fn killed_and_frozen_runners_are_replaced_however_often() {
    let mut sim = Sim::formed(&[8, 8]);
    let intent = run_on(&mut sim, "a/model", 10, &[0, 1]);
    for round in 0..12 {
        let fault = if round % 2 == 0 { Sim::kill_runner } else { Sim::freeze_runner };
        fault(&mut sim, 1, &intent.instance_id);
        sim.run(25.0);
        assert_eq!(hosts_of(&sim, &intent), [0, 1]);
    }
}

#[test]
fn a_permanent_failure_is_tried_once_and_a_recurring_one_five_times() {
    for (model, launches, message) in
        [(BROKEN, 1, "bad tensor"), (FLAKY, 5, "gave up after 5 attempts: crashed")]
    {
        let mut sim = Sim::formed(&[8]);
        let intent = load(&mut sim, model, 1);
        sim.run(30.0);
        let again = load(&mut sim, model, 1);
        assert_eq!(sim.answers[&again.command_id], Err(Refusal::Failed(message.into())));
        sim.run(200.0);
        assert_eq!(sim.launches.len(), launches);
        let state = sim.state(0);
        assert_eq!(failure(state, &state.instances[&intent.instance_id]).unwrap().message, message);

        let later = load(&mut sim, model, 1);
        assert_eq!(sim.answers[&later.command_id], Ok(later.instance_id));
    }
}

#[test]
fn only_idle_on_demand_instances_give_way() {
    let mut sim = Sim::formed(&[8]);
    let first = load(&mut sim, "a/first", 5);
    let twin = load(&mut sim, "a/first", 5);
    assert_eq!(sim.answers[&twin.command_id], Ok(first.instance_id.clone()));
    sim.run(2.0);
    sim.set_busy(0, &first.instance_id, true);
    let refused = load(&mut sim, "a/second", 5);
    assert!(matches!(sim.answers[&refused.command_id], Err(Refusal::Busy(_))));

    sim.set_busy(0, &first.instance_id, false);
    run_on(&mut sim, "a/explicit", 5, &[0]);
    assert!(hosts_of(&sim, &first).is_empty());
    let refused = load(&mut sim, "a/first", 5);
    assert!(matches!(sim.answers[&refused.command_id], Err(Refusal::Impossible(_))));
}

#[test]
fn a_restart_of_all_restores_what_was_placed_but_not_what_was_deleted() {
    let mut sim = Sim::formed(&[8, 8]);
    let kept = run_on(&mut sim, "a/kept", 1, &[0, 1]);
    let deleted = run_on(&mut sim, "a/deleted", 1, &[0]);
    sim.kill(0);
    sim.delete(1, &deleted);
    sim.kill(1);
    sim.start(0);
    sim.run(10.0);
    sim.start(1);
    sim.run(10.0);
    sim.check_converged();
    assert!(sim.state(0).instances.keys().eq([&kept.instance_id]));
    assert_eq!(hosts_of(&sim, &kept), [0, 1]);
}

#[test]
fn a_node_that_cannot_hear_the_master_serves_by_itself() {
    let mut sim = Sim::formed(&[8, 8, 8]);
    sim.cuts.extend([(0, 2), (2, 0)]);
    sim.run(20.0);
    assert_eq!(sim.machine(1).master(), &sim.hosts[0].id);
    assert_eq!(sim.machine(2).master(), &sim.hosts[2].id);
    let intent = sim.intent("a/model", 1, 1);
    sim.command(2, &intent);
    sim.run(3.0);
    assert!(hosts_of(&sim, &intent).contains(&2));
}

#[test]
fn each_new_node_earns_a_failed_instance_one_more_try() {
    let mut sim = Sim::formed(&[8, 8]);
    sim.kill(1);
    sim.run(1.0);
    let intent = sim.intent(BROKEN, 1, 1);
    sim.command(0, &intent);
    sim.run(10.0);
    assert_eq!(sim.launches.len(), 1);
    // Too small to be given the model, so its leaving takes no placement away.
    sim.hosts[1].memory = 0;
    for _ in 0..3 {
        sim.start(1);
        sim.run(10.0);
        sim.kill(1);
        sim.run(10.0);
    }
    assert_eq!(sim.launches.len(), 2);
}
