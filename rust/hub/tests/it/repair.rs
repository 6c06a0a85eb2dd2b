use std::sync::atomic::AtomicU64;

use exo_hub::{Hub, Need, Pulled};
use rand::rngs::StdRng;
use rand::seq::IteratorRandom;
use rand::{Rng, SeedableRng};

use crate::fixtures::*;
use crate::mock_hub::{Fault, MockHub};

const TEMPLATE: &str = "chat_template.jinja";

fn repository() -> Files {
    let mut all = sharded(0);
    all.extend(files(&[
        (TEMPLATE, b"{% for m in messages %}{{ m.content }}{% endfor %}Assistant:"),
        ("merges.txt", b"a b\nab c\n"),
        ("tokenizer_config.json", br#"{"eos_token": "</s>"}"#),
    ]));
    all
}

async fn downloaded() -> (MockHub, Machine) {
    let hub = MockHub::start(&repository()).await;
    let machine = Machine::online(&hub.url);
    machine.download().await.unwrap();
    hub.state().seen.clear();
    (hub, machine)
}

/// As `exo pull` does it: the card first.
async fn pull(hub: &Hub) -> exo_hub::Result<Pulled> {
    let card = hub.card_to_pull(MODEL, &[]).await?;
    hub.pull(&card.model_id, &Need::All, &AtomicU64::default()).await
}

fn with(mut all: Files, more: &[(&str, &[u8])]) -> Files {
    all.extend(files(more));
    all
}

#[tokio::test]
async fn any_damage_to_any_file_is_repaired() {
    let (_hub, machine) = downloaded().await;
    let (dir, original) = (machine.dir(), repository());
    let mut rng = StdRng::seed_from_u64(0);
    for round in 0..40 {
        for (name, data) in original.iter().choose_multiple(&mut rng, 1 + round % 3) {
            let mut data = data.clone();
            let at = rng.gen_range(0..data.len());
            match rng.gen_range(0..4) {
                0 => data.clear(),
                // A flipped bit in text that stays valid cannot be told from an edit.
                1 if name.ends_with(".safetensors") => data[at] ^= 1,
                2 if name.ends_with(".safetensors") => data[at % 60] ^= 1,
                _ => data.truncate(at),
            }
            std::fs::write(dir.join(name), data).unwrap();
        }
        assert_eq!(pull(&machine.hub).await, Ok(Pulled::Fetched), "round {round}");
        for name in names(&dir).iter().filter(|name| name.ends_with(".old")) {
            std::fs::remove_file(dir.join(name)).unwrap();
        }
        assert_holds(&dir, &original);
    }
}

#[tokio::test]
async fn a_whole_model_is_read_and_nothing_is_asked() {
    let (hub, machine) = downloaded().await;
    let checked = AtomicU64::default();
    assert_eq!(machine.hub.pull(&model(), &Need::All, &checked).await, Ok(Pulled::Unchanged));
    let total: usize = repository().values().map(Vec::len).sum();
    assert_eq!(checked.into_inner(), total as u64);
    assert!(hub.state().seen.is_empty());
}

#[tokio::test]
async fn what_may_be_the_users_work_is_kept() {
    let (_hub, machine) = downloaded().await;
    let (dir, tuned) = (machine.dir(), &sharded(1)[&shard(2)]);
    let edits: [(&str, &[u8]); 2] = [(TEMPLATE, b"mine"), ("tokenizer_config.json", b"{}")];
    write(&dir, &files(&edits));
    write(&dir, &files(&[(&shard(2), tuned), (&shard(3), b"cut"), ("config.json", b"{1")]));
    pull(&machine.hub).await.unwrap();
    write(&dir, &files(&[("config.json", b"{2")]));
    pull(&machine.hub).await.unwrap();

    let aside: [(&str, &[u8]); 3] = [
        (&format!("{}.old", shard(2)), tuned),
        ("config.json.old", b"{1"),
        ("config.json.old.old", b"{2"),
    ];
    assert_holds(&dir, &with(with(repository(), &edits), &aside));
}

#[tokio::test]
async fn a_converted_folder_keeps_its_weights_and_gets_its_tokenizer_back() {
    let (_hub, machine) = downloaded().await;
    let dir = machine.dir();
    let converted = safetensors(&[("model.layers.0.mlp.weight", 8)], 0);
    let mut expected = with(repository(), &[(&shard(2), &converted)]);
    expected.remove("merges.txt");
    std::fs::remove_file(dir.join("merges.txt")).unwrap();
    write(&dir, &files(&[(&shard(2), &converted), ("tokenizer.json", b"{")]));
    pull(&machine.hub).await.unwrap();
    assert_holds(&dir, &with(expected, &[("tokenizer.json.old", b"{")]));
}

#[tokio::test]
async fn a_deleted_small_file_comes_back() {
    let (_hub, machine) = downloaded().await;
    std::fs::remove_file(machine.dir().join(TEMPLATE)).unwrap();
    assert_eq!(pull(&machine.hub).await, Ok(Pulled::Fetched));
    assert_holds(&machine.dir(), &repository());
}

#[tokio::test]
async fn a_repair_that_fails_leaves_a_working_folder_as_it_was() {
    let (hub, machine) = downloaded().await;
    let (dir, tuned) = (machine.dir(), &sharded(1)[&shard(2)]);
    write(&dir, &files(&[(&shard(2), tuned)]));
    std::fs::remove_file(dir.join(TEMPLATE)).unwrap();
    for name in [&shard(2), TEMPLATE] {
        hub.fail(name, (0..6).map(|_| Fault::Status(500, "")));
    }
    assert_says(pull(&machine.hub).await, &[&shard(2), "not repaired", "500"]);
    assert_eq!(machine.hub.folders().find(&model()).map(|folder| folder.dir), Some(dir.clone()));
    assert!(std::fs::read(dir.join(shard(2))).unwrap() == *tuned);
    assert!(!dir.join(format!("{TEMPLATE}.partial")).exists());

    pull(&machine.hub).await.unwrap();
    assert_holds(&dir, &with(repository(), &[(&format!("{}.old", shard(2)), tuned)]));
}

#[tokio::test]
async fn a_stray_file_does_not_count_against_a_copied_folder() {
    let (machine, copied) =
        (Machine::offline(), with(repository(), &[("config_backup.json", b"")]));
    write(&machine.dir(), &copied);
    assert_eq!(pull(&machine.hub).await, Ok(Pulled::Unchanged));
    assert_holds(&machine.dir(), &copied);
}

#[tokio::test]
async fn a_copied_folder_is_repaired_if_the_hub_knows_it_and_else_left_alone() {
    let damaged = with(repository(), &[(&shard(2), b"cut"), ("config.json", b"")]);
    let offline = Machine::offline();
    write(&offline.dir(), &damaged);
    assert_says(pull(&offline.hub).await, &["is broken", "not repaired", "offline"]);
    assert_says(
        offline.hub.pull(&model(), &Need::All, &AtomicU64::default()).await,
        &["is broken", "not repaired", "offline"],
    );
    assert_holds(&offline.dir(), &damaged);

    let hub = MockHub::start(&repository()).await;
    let online = Machine::online(&hub.url);
    write(&online.dir(), &damaged);
    pull(&online.hub).await.unwrap();
    assert_holds(&online.dir(), &with(repository(), &[("config.json.old", b"")]));
}

#[tokio::test]
async fn a_read_only_folder_is_named_and_not_touched() {
    let (hub, root) = (MockHub::start(&repository()).await, tempfile::tempdir().unwrap());
    let damaged = with(repository(), &[("tokenizer.json", b"{")]);
    write(&root.path().join(FOLDER), &damaged);
    let read_only = root.path().to_str().unwrap();
    let machine =
        Machine::with(&[("HF_ENDPOINT", &hub.url), ("EXO_MODELS_READ_ONLY_DIRS", read_only)]);
    assert_says(pull(&machine.hub).await, &[read_only, "tokenizer.json", "only reads"]);
    assert_holds(&root.path().join(FOLDER), &damaged);
}
