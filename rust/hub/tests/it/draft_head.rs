//! What placement learns of a multi-token prediction head, and which files it needs.

use std::ops::ControlFlow;
use std::time::Duration;

use exo_hub::{ErrorKind, Need, blocking};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::mock_hub::{Fault, MockHub, hub_and_machine};

const HEAD_FILE: &str = "mtp.safetensors";
const HEAD: [(&str, usize); 3] = [
    ("model.layers.4.hnorm.weight", 64),
    ("model.layers.4.mlp.weight", 500),
    ("model.layers.4.shared_head.head.weight", 1000),
];
/// Without its copy of the output projection.
const HEAD_BYTES: u64 = 2 * 564;

fn without_head() -> Files {
    let (mut files, mut config) = (sharded(0), config());
    config["model_type"] = "glm4_moe".into();
    config["num_nextn_predict_layers"] = 1.into();
    files.insert("config.json".into(), config.to_string().into());
    files
}

fn with_head_in(file: &str) -> Files {
    let mut files = without_head();
    files.insert(file.into(), safetensors(&HEAD, 0));
    if file != HEAD_FILE {
        let mut index: Value = serde_json::from_slice(&files[INDEX]).unwrap();
        for (name, _) in HEAD {
            index["weight_map"][name] = json!(file);
        }
        files.insert(INDEX.into(), index.to_string().into());
    }
    files
}

fn weights_of(machine: &Machine) -> Vec<String> {
    names(&machine.dir()).into_iter().filter(|name| name.ends_with(".safetensors")).collect()
}

#[tokio::test]
async fn a_head_is_sized_before_the_download_and_fetched_only_when_wanted() {
    for file in ["more.safetensors", HEAD_FILE] {
        let mock = MockHub::start(&with_head_in(file)).await;
        let machine = Machine::online(&mock.url);
        let profile = machine.hub.profile(&model()).await.unwrap();
        let head = profile.draft_head.unwrap();
        assert_eq!(head.layer.bytes, HEAD_BYTES);
        assert_eq!(head.layer.active_bytes, HEAD_BYTES + profile.head_bytes);
        assert_eq!(head.layer.kv_bytes_per_token, profile.layers[3].kv_bytes_per_token);
        assert_eq!((head.embedding_bytes, head.reads_layer), (2000, None));

        machine.hub.download(&model(), &layers(3..4)).await.unwrap();
        assert_eq!(weights_of(&machine), [shard(5), shard(6)]);
        machine.hub.download(&model(), &Need::DraftHead).await.unwrap();
        assert_eq!(weights_of(&machine), [shard(1), shard(5), shard(6), file.into()]);
        assert_holds(&machine.download().await.unwrap(), &with_head_in(file));
        assert_eq!(machine.hub.profile(&model()).await.unwrap(), profile);
    }
}

#[tokio::test]
async fn a_config_key_or_a_broken_file_is_no_head() {
    let mut broken = without_head();
    broken.insert(HEAD_FILE.into(), b"not safetensors".to_vec());
    for files in [without_head(), broken] {
        let mock = MockHub::start(&files).await;
        let machine = Machine::online(&mock.url);
        assert_eq!(machine.hub.profile(&model()).await.unwrap().draft_head, None);
        machine.download().await.unwrap();
        let mut profile = machine.hub.profile(&model()).await.unwrap();
        assert_eq!(profile.draft_head, None);
        profile.set_draft_head(77);
        assert_eq!(profile.draft_head.unwrap().layer.bytes, 77);
    }
}

#[tokio::test]
async fn a_script_gives_up_on_a_part_that_stalls() {
    let (mock, machine) = hub_and_machine().await;
    mock.fail(&shard(1), [Fault::Hold(10)]);
    let fetch = |patience: Duration| {
        let hub = machine.hub.clone();
        blocking(move || hub.fetch_part_blocking(&model(), patience, |_| ControlFlow::Continue(())))
    };
    let error = fetch(Duration::from_millis(300)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("has arrived for 300ms"), "{error}");
    mock.state().released = true;
    assert_holds(&fetch(Duration::MAX).await.unwrap(), &sharded(0));
}
