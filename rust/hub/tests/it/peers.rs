use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_hub::{Hub, Need, Peers};
use futures::future::join_all;
use futures::stream::{self, BoxStream, StreamExt};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::fixtures::*;
use crate::mock_hub::{Fault, MockHub};

/// Machines that reach each other in memory, after random delays.
pub struct Network {
    up: Mutex<BTreeMap<String, Hub>>,
    delays: Mutex<StdRng>,
    /// Applied to every frame.
    tamper: Mutex<fn(Bytes) -> Bytes>,
}

struct Link(String, Arc<Network>);

pub fn connect<'a>(machines: impl IntoIterator<Item = &'a Machine>, seed: u64) -> Arc<Network> {
    let delays = Mutex::new(StdRng::seed_from_u64(seed));
    let network =
        Arc::new(Network { up: Mutex::default(), delays, tamper: Mutex::new(|frame| frame) });
    for (id, machine) in machines.into_iter().enumerate() {
        network.up.lock().insert(id.to_string(), machine.hub.clone());
        machine.hub.set_peers(Some(Arc::new(Link(id.to_string(), network.clone()))));
    }
    network
}

fn frames(hub: Hub, request: Bytes, delay: Duration) -> BoxStream<'static, Bytes> {
    let (sender, mut receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::time::sleep(delay).await;
        hub.serve(&request, sender).await;
    });
    stream::poll_fn(move |context| receiver.poll_recv(context)).boxed()
}

impl Peers for Link {
    fn own_id(&self) -> &str {
        &self.0
    }

    fn ids(&self) -> Vec<String> {
        self.1.up.lock().keys().filter(|id| **id != self.0).cloned().collect()
    }

    fn request(&self, peer: &str, request: Bytes) -> BoxStream<'static, io::Result<Bytes>> {
        let Some(hub) = self.1.up.lock().get(peer).cloned() else { return stream::empty().boxed() };
        let delay = Duration::from_millis(self.1.delays.lock().gen_range(0..4));
        let tamper = *self.1.tamper.lock();
        frames(hub, request, delay).map(tamper).map(Ok).boxed()
    }
}

#[tokio::test]
async fn a_cluster_fetches_each_file_once() {
    for seed in 0..8 {
        let hub = MockHub::start(&sharded(0)).await;
        let machines: Vec<Machine> = (0..4).map(|_| Machine::online(&hub.url)).collect();
        connect(&machines, seed);
        let rank = async |(rank, machine): (usize, &Machine)| {
            machine.hub.download(&model(), &layers(rank..rank + 1)).await.unwrap();
            assert_holds(&machine.download().await.unwrap(), &sharded(0));
        };
        join_all(machines.iter().enumerate().map(rank)).await;
        for name in sharded(0).keys().map(String::as_str).chain(["revision/main"]) {
            assert_eq!(hub.ranges(name).len(), 1, "{name} with seed {seed}");
        }
    }
}

#[tokio::test]
async fn weights_that_the_index_places_in_a_subfolder_come_from_the_hub_or_a_peer() {
    const TOWER: &str = "optiq/optiq_vision.safetensors";
    let mut repository = sharded(0);
    let mut index: Value = serde_json::from_slice(&repository[INDEX]).unwrap();
    index["weight_map"]["vision_tower.weight"] = TOWER.into();
    repository.insert(INDEX.into(), index.to_string().into());
    repository.insert(TOWER.into(), safetensors(&[("vision_tower.weight", 4)], 0));
    let tower_of = async |machine: &Machine| {
        let path = machine.download().await.unwrap().join(TOWER);
        assert_eq!(std::fs::read(&path).unwrap(), repository[TOWER]);
        path
    };

    let hub = MockHub::start(&repository).await;
    let online = Machine::online(&hub.url);
    std::fs::remove_file(tower_of(&online).await).unwrap();
    tower_of(&online).await;

    let [copied, other] = [Machine::offline(), Machine::offline()];
    write(&copied.path("models").join(FOLDER), &repository);
    connect([&copied, &other], 0);
    tower_of(&other).await;
}

#[tokio::test]
async fn a_latecomer_keeps_the_clusters_revision() {
    let hub = MockHub::start(&sharded(0)).await;
    let (first, second) = (Machine::online(&hub.url), Machine::online(&hub.url));
    connect([&first, &second], 0);
    first.hub.download(&model(), &layers(0..2)).await.unwrap();
    hub.state().revisions.push(sharded(1));
    assert_holds(&second.download().await.unwrap(), &sharded(0));
    assert!((1..=6).all(|number| hub.ranges(&shard(number)).len() == 1));
}

#[tokio::test]
async fn a_file_is_passed_on_as_it_arrives_and_resumed_when_its_fetcher_stops() {
    let hub = MockHub::start(&sharded(0)).await;
    let (first, second) = (Machine::online(&hub.url), Machine::online(&hub.url));
    connect([&first, &second], 0);
    hub.fail(&shard(2), [Fault::Hold(1000)]);
    let fetcher = async {
        tokio::select! {
            _ = first.download() => panic!("a held download finished"),
            () = until(|| second.partial_length(&shard(2)) == 1000) => {}
        }
    };
    let follower = async {
        until(|| first.partial_length(&shard(2)) == 1000).await;
        second.download().await.unwrap()
    };
    assert_holds(&tokio::join!(fetcher, follower).1, &sharded(0));
    assert_eq!(hub.ranges(&shard(2)), ["", "bytes=1000-"]);
}

#[tokio::test]
async fn an_offline_node_copies_and_resumes_a_hand_copied_folder() {
    let (holder, other) = (Machine::offline(), Machine::offline());
    write(&holder.dir(), &sharded(0));
    write(&holder.dir(), &files(&[("notes.txt", b"private")]));
    let good = (&*format!("{}.partial", shard(2)), &sharded(0)[&shard(2)][..5000]);
    write(&other.dir(), &files(&[good, (&format!("{}.partial", shard(3)), b"wrong")]));
    connect([&holder, &other], 0);
    assert_eq!(other.hub.card(MODEL, &[]).await.unwrap(), holder.hub.resolve(MODEL, &[]).unwrap());
    assert_holds(&other.download().await.unwrap(), &sharded(0));
    assert!(!holder.dir().join(".exo-manifest.json").exists());
}

#[tokio::test]
async fn an_edited_config_is_what_peers_get() {
    let hub = MockHub::start(&sharded(0)).await;
    let (editor, other) = (Machine::online(&hub.url), Machine::online(&hub.url));
    let mut edited = sharded(0);
    edited.get_mut("config.json").unwrap().push(b'\n');
    write(&editor.download().await.unwrap(), &edited);
    connect([&editor, &other], 0);
    for machine in [&editor, &other] {
        assert_holds(&machine.download().await.unwrap(), &edited);
    }
}

#[tokio::test]
async fn a_node_without_the_hub_waits_for_one_that_has_it() {
    let hub = MockHub::start(&sharded(0)).await;
    hub.state().gated_by = Some("secret");
    let holder = Machine::with(&[("HF_ENDPOINT", &hub.url), ("HF_TOKEN", "secret")]);
    let (tokenless, offline) = (Machine::online(&hub.url), Machine::offline());
    connect([&tokenless, &offline, &holder], 0);
    for dir in join_all([&tokenless, &offline, &holder].map(Machine::download)).await {
        assert_holds(&dir.unwrap(), &sharded(0));
    }
}

#[tokio::test]
async fn offline_nodes_do_not_wait_for_each_other_forever() {
    let machines = [Machine::offline(), Machine::offline()];
    connect(&machines, 0);
    for result in join_all(machines.iter().map(Machine::download)).await {
        assert_says(result, &["offline"]);
    }
}

#[tokio::test]
async fn a_peers_damaged_file_is_replaced_from_the_hub() {
    let hub = MockHub::start(&sharded(0)).await;
    let (damaged, other) = (Machine::online(&hub.url), Machine::online(&hub.url));
    write(&damaged.download().await.unwrap(), &files(&[(&shard(2), &sharded(1)[&shard(2)])]));
    connect([&damaged, &other], 0);
    assert_holds(&other.download().await.unwrap(), &sharded(0));
    assert_eq!((hub.ranges(&shard(2)).len(), hub.ranges(&shard(3)).len()), (2, 1));
}

#[tokio::test]
async fn the_hub_finishes_what_a_departed_hand_copy_began() {
    let hub = MockHub::start(&sharded(0)).await;
    let (holder, other) = (Machine::offline(), Machine::online(&hub.url));
    write(&holder.dir(), &sharded(0));
    let network = connect([&holder, &other], 0);
    other.hub.download(&model(), &layers(0..2)).await.unwrap();
    assert!(hub.state().seen.is_empty());
    network.up.lock().remove("0");
    assert_holds(&other.hub.download(&model(), &Need::All).await.unwrap(), &sharded(0));
    assert!(hub.ranges(&shard(2)).is_empty());
}

#[tokio::test]
async fn a_faulty_peer_cannot_plant_files_or_data() {
    let rename: fn(Bytes) -> Bytes = |frame| match std::str::from_utf8(&frame) {
        Ok(text) => text.replace("tokenizer.json", "../tokenizer.json").into(),
        Err(_) => frame,
    };
    let garble: fn(Bytes) -> Bytes =
        |frame| if frame.len() > 100_000 { vec![b'D'; frame.len()].into() } else { frame };
    for tamper in [rename, garble, |_| Bytes::from_static(b"R{")] {
        let hub = MockHub::start(&sharded(0)).await;
        let (faulty, other) = (Machine::online(&hub.url), Machine::online(&hub.url));
        faulty.download().await.unwrap();
        *connect([&faulty, &other], 0).tamper.lock() = tamper;
        assert_holds(&other.download().await.unwrap(), &sharded(0));
        assert_eq!(names(&other.path("models")), [FOLDER]);
    }
}

#[tokio::test]
async fn a_peer_can_read_nothing_but_model_files() {
    let machine = Machine::offline();
    write(
        &machine.dir(),
        &files(&[("tokenizer.json", b"{}"), ("notes.txt", b"hi"), (".token", b"hi")]),
    );
    write(machine.home.path(), &files(&[("config.json", b"hi"), ("models/config.json", b"hi")]));
    let ask = async |request: Value| {
        let answer = frames(machine.hub.clone(), request.to_string().into(), Duration::ZERO);
        answer.filter(|frame| std::future::ready(frame.len() > 1)).collect::<Vec<_>>().await
    };
    let read = |model: &str, name: &str| json!({"model": model, "question": {"read": {"file": {"name": name, "size": 2}, "offset": 0}}});
    assert_eq!(ask(read(MODEL, "tokenizer.json")).await, ["D{}", "R\"sent\""]);
    let claim =
        json!({"model": MODEL, "question": {"stance": {"name": "tokenizer.json", "size": 2}}});
    assert_eq!(ask(claim).await, [r#"R{"stance":"has"}"#]);
    let absolute = machine.path("config.json").display().to_string();
    let names = ["notes.txt", ".token", "../config.json", "1_Pooling/../../config.json", &absolute];
    let models = ["..", ".", "", machine.home.path().to_str().unwrap()];
    let requests = names
        .map(|name| read(MODEL, name))
        .into_iter()
        .chain(models.map(|model| read(model, "config.json")));
    for request in requests.chain([json!(7), json!("x".repeat(5000))]) {
        assert_eq!(ask(request.clone()).await, ["R\"refused\""], "{request}");
    }
}

#[tokio::test]
async fn a_copied_folder_with_a_broken_file_is_not_passed_on() {
    let hub = MockHub::start(&sharded(0)).await;
    let machines = [Machine::offline(), Machine::online(&hub.url)];
    write(&machines[0].dir(), &sharded(0));
    write(&machines[0].dir(), &files(&[("tokenizer.json", b"{\"cut")]));
    let _network = connect(&machines, 0);
    assert_holds(&machines[1].download().await.unwrap(), &sharded(0));
}
