//! Ids that name a revision or a subfolder.

use exo_hub::Need;

use crate::fixtures::*;
use crate::mock_hub::{MockHub, hub_and_machine};

async fn download(machine: &Machine, suffix: &str) -> exo_hub::Result<std::path::PathBuf> {
    machine.hub.download(&format!("{MODEL}{suffix}").parse().unwrap(), &Need::All).await
}

#[tokio::test]
async fn a_tag_has_a_folder_beside_mains_and_leaves_the_short_name_to_it() {
    let (hub, machine) = hub_and_machine().await;
    hub.state().revisions.push(sharded(1));
    assert_holds(&download(&machine, "@v0").await.unwrap(), &sharded(0));
    assert_holds(&download(&machine, "").await.unwrap(), &sharded(1));
    let resolved = |name| machine.hub.resolve(name, &[]).unwrap().model_id.to_string();
    assert_eq!(resolved("tiny-chat"), MODEL);
    assert_eq!(resolved("tiny-chat@v0"), format!("{MODEL}@v0"));
}

#[tokio::test]
async fn a_subfolder_is_a_model_of_its_own() {
    let mut repository = sharded(0);
    repository
        .extend(sharded(1).into_iter().map(|(name, data)| (format!("mlx/4bit/{name}"), data)));
    let mirrors: [fn(&str) -> bool; 3] =
        [|_| false, |target| target.contains("recursive=true"), |target| target.contains("tree/")];
    for unserved in mirrors {
        let hub = MockHub::start(&repository).await;
        hub.state().unserved = Some(unserved);
        let machine = Machine::online(&hub.url);
        assert_holds(&download(&machine, "@main/mlx/4bit").await.unwrap(), &sharded(1));
        assert_says(download(&machine, "@main/mlx/4").await, &["mlx/4:", "no safetensors"]);
    }
}

#[tokio::test]
async fn the_hugging_face_cache_gives_only_the_revision_that_is_asked_for() {
    let machine = Machine::offline();
    let cached = machine.path(&format!(".cache/huggingface/hub/models--{FOLDER}"));
    write(&cached.join("snapshots/abc/4bit"), &sharded(0));
    write(&cached.join("snapshots/def"), &sharded(1));
    write(&cached, &files(&[("refs/v1", b"abc"), ("refs/main", b"def")]));
    assert_eq!(download(&machine, "@v1/4bit").await.unwrap(), cached.join("snapshots/abc/4bit"));
    assert_eq!(download(&machine, "@def").await.unwrap(), cached.join("snapshots/def"));
    assert_says(download(&machine, "@v2").await, &["offline"]);
}
