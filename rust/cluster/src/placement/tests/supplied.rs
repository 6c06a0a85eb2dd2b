//! Instances that users supply.

use super::*;

fn shard(instance: &mut Instance, rank: usize) -> &mut Shard {
    let mut shards = instance.shard_assignments.runner_to_shard.values_mut();
    shards.find(|shard| shard.device_rank == rank).unwrap()
}

fn hosts(instance: &mut Instance) -> &mut BTreeMap<NodeId, Vec<Host>> {
    let (InstanceKind::Ring { hosts_by_node, .. } | InstanceKind::Jaccl { hosts_by_node, .. }) =
        &mut instance.kind;
    hosts_by_node
}

#[test]
fn a_faulty_instance_is_refused_with_the_cause() {
    let state = mesh(&[6, 6]);
    let good = place(&state, &request(profile(), 2)).instance;
    let refusal = |spoil: fn(&mut Instance)| {
        let mut instance = good.clone();
        spoil(&mut instance);
        Placer::new(&state).validate(instance, 0).unwrap_err().to_string()
    };
    let refusals = [
        (refusal(|i| i.shard_assignments.runner_to_shard.clear()), "no shards"),
        (refusal(|i| i.shard_assignments.node_to_runner.clear()), "one runner"),
        (refusal(|i| i.shard_assignments.model_id = "a/b".parse().unwrap()), "model id"),
        (refusal(|i| shard(i, 1).device_rank = 0), "ranks 0 to 1"),
        (refusal(|i| shard(i, 1).start_layer = 17), "must start at layer 16"),
        (refusal(|i| shard(i, 1).end_layer = 31), "no rank holds layer 31"),
        (refusal(|i| shard(i, 1).end_layer = usize::MAX), "not a legal one"),
        (refusal(|i| (shard(i, 0).end_layer, shard(i, 1).start_layer) = (1, 1)), "n1 has 6.0 GiB"),
        (refusal(|i| hosts(i).get_mut(&node(0)).unwrap()[1].ip = ip(9, 9)), "no way to n1"),
    ];
    for (message, cause) in refusals {
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_stale_preview_is_refused() {
    let instance = place(&mesh(&[6, 6]), &request(profile(), 2)).instance;
    let refusal = |state| Placer::new(&state).validate(instance.clone(), 0).unwrap_err().refusal;
    assert_eq!(refusal(mesh(&[6])), Refusal::Nodes);
    assert_eq!(refusal(mesh(&[6, 2])), Refusal::Memory);
    assert_eq!(refusal(nodes([6 * GIB; 2])), Refusal::Network);
    let mut created = mesh(&[64, 64]);
    create(&mut created, &instance);
    assert_eq!(refusal(created), Refusal::Invalid);
}

#[test]
fn ranks_that_share_a_port_as_in_exo_get_their_own() {
    let state = mesh(&[6, 6]);
    let mut instance = place(&state, &request(profile(), 2)).instance;
    hosts(&mut instance).values_mut().flatten().for_each(|host| host.port = 50_000);
    let ports = wiring::listening_ports(&Placer::new(&state).validate(instance, 0).unwrap());
    assert!(ports[0].abs_diff(ports[1]) >= 2, "{ports:?}");
}

#[test]
fn a_jaccl_instance_from_exo_gains_its_hosts() {
    let state = with_rdma(mesh(&[6, 6]));
    let mut instance = place(&state, &tensor(InstanceMeta::MlxJaccl, 2)).instance;
    hosts(&mut instance).clear();
    let checked = Placer::new(&state).validate(instance.clone(), 0).unwrap();
    assert!(checked.ring(&node(1), None).is_some_and(|ring| ring.jaccl.is_some()));

    let InstanceKind::Jaccl { jaccl_devices, .. } = &mut instance.kind else { unreachable!() };
    jaccl_devices[0][1] = Some("rdma_en9".into());
    let error = Placer::new(&state).validate(instance, 0).unwrap_err();
    assert!(error.to_string().contains("[0][1]"), "{error}");
}
