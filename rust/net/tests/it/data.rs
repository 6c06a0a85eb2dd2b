use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use exo_net::{Bytes, Error, Event, LastValue, MAX_MESSAGE_BYTES, NetConfig, Warning};

use crate::support::*;

async fn message(node: &mut Node) -> (String, String, Bytes) {
    node.next(|event| match event {
        Event::Message { from, topic, payload } => Some((from, topic, payload)),
        _ => None,
    })
    .await
}

#[tokio::test]
async fn a_burst_of_messages_arrives_whole_and_in_order() {
    let (mut a, mut b) = Cluster::new().pair().await;
    assert!(b.net.subscribe("tópico/*") && !b.net.subscribe("tópico/*"));
    a.net.subscribe("tópico/*");
    a.net.broadcast("tópico/other", "unwanted".into()).unwrap();
    let payload = |index: usize| match index {
        2500 => Bytes::from(pattern(5 << 20, 0)),
        _ => index.to_string().into(),
    };
    for index in 0..5000 {
        a.net.publish("tópico/*", payload(index)).await.unwrap();
    }
    for index in 0..5000 {
        assert!(message(&mut b).await == ("a".to_owned(), "tópico/*".to_owned(), payload(index)));
    }
    a.net.broadcast("tópico/*", "last words".into()).unwrap();
    a.net.shutdown().await;
    assert_eq!(message(&mut b).await.2, "last words");
    assert_eq!((a.events.recv().await, a.events.recv().await), (Some(up("b")), None));
}

#[tokio::test]
async fn a_direct_message_reaches_only_its_node() {
    let cluster = Cluster::new();
    let (a, mut b) = cluster.pair().await;
    let mut c = cluster.start("c").await;
    all_up(&[&a, &b, &c]).await;
    assert!(b.net.subscribe("t") && c.net.subscribe("t"));
    a.net.send("b", "t", "for b".into()).unwrap();
    a.net.send("c", "t", "for c".into()).unwrap();
    assert_eq!(message(&mut b).await.2, "for b");
    assert_eq!(message(&mut c).await.2, "for c");
    assert_eq!(a.net.send("d", "t", Bytes::new()), Err(Error::PeerUnreachable("d".to_owned())));
    let too_large = a.net.send("b", "t", vec![0; MAX_MESSAGE_BYTES + 1].into());
    assert!(matches!(too_large, Err(Error::TooLarge { .. })));
}

#[tokio::test]
async fn a_heartbeat_carries_a_message_and_the_values_that_waited_for_it() {
    let cluster = Cluster::new();
    let silence_limit = std::time::Duration::from_secs(5);
    let a = Node::start(NetConfig { silence_limit, ..cluster.config("a") }).await;
    let mut b = Node::start(NetConfig { silence_limit, ..cluster.config("b") }).await;
    all_up(&[&a, &b]).await;
    b.net.subscribe("t");
    for (round, reading) in ["1", "2"].into_iter().enumerate() {
        a.net.values().set_with_heartbeat("load", "stale".to_owned()).unwrap();
        a.net.values().set_with_heartbeat("load", reading.to_owned()).unwrap();
        a.net.values().set("urgent", round.to_string()).unwrap();
        a.net.broadcast_with_heartbeat("t", reading.into()).unwrap();
        assert_eq!(message(&mut b).await.2, reading);
        assert_eq!(b.net.values().get("*").unwrap(), a.net.values().get("*").unwrap());
    }
    // With no message to carry, the heartbeat goes by itself.
    a.net.values().set_with_heartbeat("load", "3".to_owned()).unwrap();
    eventually(|| b.net.values().get("load").unwrap()[0].value.as_deref() == Some("3")).await;
}

#[tokio::test]
async fn last_values_reach_a_latecomer_and_leave_with_their_node() {
    let cluster = Cluster::new();
    let a = cluster.start("a").await;
    a.net.values().set("load/a", "old".to_owned()).unwrap();
    a.net.values().set("load/a", "1".to_owned()).unwrap();
    a.net.values().set("other", "x".to_owned()).unwrap();
    let b = cluster.start("b").await;
    let mut changes = b.net.values().watch("load/*").unwrap();
    let mut expect = async |key: &str, value: Option<&str>| {
        let (node, key, value) = ("a".to_owned(), key.to_owned(), value.map(str::to_owned));
        assert_eq!(within(changes.recv()).await, Some(LastValue { node, key, value }));
    };
    expect("load/a", Some("1")).await;
    a.net.values().set("load/b", "2".to_owned()).unwrap();
    expect("load/b", Some("2")).await;
    a.net.values().clear("load/a");
    expect("load/a", None).await;
    assert_eq!(b.net.values().get("**").unwrap().len(), 2);
    assert!(matches!(a.net.values().set("big", "x".repeat(17 << 20)), Err(Error::TooLarge { .. })));
    drop(a);
    expect("load/b", None).await;
    assert_eq!(b.net.values().get("**"), Ok(vec![]));
}

#[tokio::test]
async fn storage_survives_restarts_and_a_missed_deletion_stays_deleted() {
    let (cluster, folder) = (Cluster::new(), tempfile::tempdir().unwrap());
    let start = |id| {
        Node::start(NetConfig { storage_file: Some(folder.path().join(id)), ..cluster.config(id) })
    };
    let (a, b) = (start("a").await, start("b").await);
    for key in ["cards/kept", "cards/gone"] {
        a.net.storage().put(key, key.to_uppercase()).await.unwrap();
    }
    eventually(|| b.net.storage().dump("cards/").len() == 2).await;
    b.net.shutdown().await;
    a.net.storage().delete("cards/gone").await.unwrap();
    a.net.shutdown().await;

    let b = start("b").await;
    assert_eq!(b.net.storage().get("cards/gone"), Ok(Some("CARDS/GONE".to_owned())));
    let (mut changes, written) = (b.net.storage().changes(), fs::metadata(folder.path().join("a")));
    let a = start("a").await;
    within(changes.changed()).await.unwrap();
    for node in [&a, &b] {
        let kept = BTreeMap::from([("kept".to_owned(), "CARDS/KEPT".to_owned())]);
        assert_eq!(node.net.storage().dump("cards/"), kept);
        assert_eq!(Vec::from_iter(node.net.storage().deleted("cards/")), ["gone"]);
        node.net.shutdown().await;
    }
    // It learnt nothing, so it wrote nothing.
    let version = |file: fs::Metadata| (file.ino(), file.modified().unwrap());
    assert_eq!(version(fs::metadata(folder.path().join("a")).unwrap()), version(written.unwrap()));
}

#[tokio::test]
async fn a_read_after_a_sync_sees_what_a_peer_has_just_written() {
    let (a, b) = Cluster::new().pair().await;
    for value in (0..50).map(|number| number.to_string()) {
        a.net.storage().put("key", value.clone()).await.unwrap();
        b.net.sync_storage(PATIENCE).await;
        assert_eq!(b.net.storage().get("key"), Ok(Some(value)));
    }
}

#[tokio::test]
async fn a_torn_file_is_reported_and_refilled_by_a_peer() {
    let (cluster, folder) = (Cluster::new(), tempfile::tempdir().unwrap());
    let a = cluster.start("a").await;
    a.net.storage().put("key", "value".to_owned()).await.unwrap();
    let file = folder.path().join("storage");
    fs::write(&file, "{\"format\":1,\"bla").unwrap();
    let mut b =
        Node::start(NetConfig { storage_file: Some(file.clone()), ..cluster.config("b") }).await;
    assert!(matches!(b.warning().await, Warning::Storage(text) if text.contains("torn")));
    eventually(|| fs::read_to_string(&file).is_ok_and(|text| text.contains("value"))).await;
}

#[tokio::test]
async fn a_write_that_cannot_be_saved_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let storage_file = Some(folder.path().join("storage"));
    let a = Node::start(NetConfig { storage_file, ..Cluster::new().config("a") }).await;
    let storage = a.net.storage();
    storage.put("key", "old".to_owned()).await.unwrap();
    fs::create_dir(folder.path().join("storage.new")).unwrap();
    assert!(matches!(storage.put("key", "new".to_owned()).await, Err(Error::Storage(_))));
    assert!(matches!(storage.put("a/*", String::new()).await, Err(Error::Invalid(_))));
    assert!(matches!(storage.put("key", "x".repeat(5 << 20)).await, Err(Error::TooLarge { .. })));
    assert_eq!(storage.get("key"), Ok(Some("old".to_owned())));
}
