use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use exo_hub::{ErrorKind, Hub};
use serde_json::json;

use crate::fixtures::*;
use crate::mock_hub::{Fault, MockHub, hub_and_machine};

#[tokio::test]
async fn only_the_models_files_are_fetched_each_once() {
    let mut repository = sharded(0);
    let unwanted = [
        "onnx/model.onnx",
        "onnx/config.json",
        "runs/a/events",
        "original/model.safetensors",
        "consolidated.safetensors",
        "pytorch_model.bin",
        "modeling.py",
        "trainer_state.json",
    ];
    repository.extend(unwanted.map(|name| (name.to_owned(), b"unwanted".to_vec())));
    let hub = MockHub::start(&repository).await;
    let machine = Machine::online(&format!("{}/", hub.url));
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
    for name in repository.keys() {
        assert_eq!(hub.ranges(name).len(), usize::from(sharded(0).contains_key(name)), "{name}");
    }
    hub.state().seen.clear();
    machine.download().await.unwrap();
    assert!(hub.state().seen.is_empty());
}

#[tokio::test]
async fn an_unknown_architecture_is_refused_before_any_weights_are_asked_for() {
    let (mut repository, mut config) = (sharded(0), config());
    config["text_config"] = json!({"model_type": "abacus"});
    repository.insert("config.json".into(), config.to_string().into());
    let hub = MockHub::start(&repository).await;
    let machine = Machine::online(&hub.url);
    let described = machine.hub.profile(&model()).await.unwrap_err();
    // The second download resumes one that has begun.
    for error in
        [described, machine.download().await.unwrap_err(), machine.download().await.unwrap_err()]
    {
        let message = error.to_string();
        assert!(
            message.contains("\"abacus\" is not supported") && message.contains("llama, "),
            "{message}"
        );
        assert_eq!(error.kind(), ErrorKind::Invalid);
    }
    assert!((1..=6).all(|number| hub.ranges(&shard(number)).is_empty()));
}

#[tokio::test]
async fn an_encoder_is_fetched_without_its_tests() {
    let mut repository = sharded(0);
    let names = ["encoding/encoding_dsv32.py", "encoding/test_encoding_dsv32.py", "encoding_k3.py"];
    repository.extend(names.map(|name| (name.to_owned(), b"pass".to_vec())));
    let hub = MockHub::start(&repository).await;
    let machine = Machine::online(&hub.url);
    let dir = machine.download().await.unwrap();
    assert_eq!(names.map(|name| dir.join(name).exists()), [true, false, true]);
}

#[tokio::test]
async fn a_rank_takes_only_its_own_shards() {
    for (range, expected) in [(0..1, vec![1, 2]), (1..3, vec![3, 4]), (3..4, vec![5, 6])] {
        let (_hub, machine) = hub_and_machine().await;
        let dir = machine.hub.download(&model(), &layers(range)).await.unwrap();
        let mut wanted = sharded(0);
        wanted.retain(|name, _| {
            name.ends_with(".json") || expected.iter().any(|number| *name == shard(*number))
        });
        assert_holds(&dir, &wanted);
        assert!(!machine.hub.folders().holding(&model()).unwrap().complete);
    }
}

#[tokio::test]
async fn the_last_rank_of_a_tied_model_takes_the_embedding_too() {
    let (mut files, mut tied) = (sharded(0), config());
    tied["tie_word_embeddings"] = true.into();
    files.insert("config.json".into(), tied.to_string().into());
    let hub = MockHub::start(&files).await;
    let machine = Machine::online(&hub.url);
    let dir = machine.hub.download(&model(), &layers(3..4)).await.unwrap();
    assert!(dir.join(shard(1)).exists() && !dir.join(shard(2)).exists());
}

#[tokio::test]
async fn a_cancelled_download_resumes_at_its_pinned_revision() {
    let (hub, machine) = hub_and_machine().await;
    hub.fail(&shard(2), [Fault::Hold(1000)]);
    let total: usize = sharded(0).values().map(Vec::len).sum();
    let shown = || machine.hub.progress(&model()).unwrap_or_default();
    tokio::select! {
        _ = machine.download() => panic!("a held download finished"),
        () = async {
            until(|| shown().downloaded.in_bytes == (total - sharded(0)[&shard(2)].len() + 1000) as u64).await;
            let progress = shown();
            assert_eq!((progress.total.in_bytes, progress.completed_files, progress.total_files), (total as u64, 8, 9));
            assert_eq!(progress.files[&shard(2)].downloaded.in_bytes, 1000);
        } => {}
    }
    hub.state().revisions.push(sharded(1));
    let restarted = Hub::new(machine.hub.config().clone());
    assert_holds(&restarted.download(&model(), &exo_hub::Need::All).await.unwrap(), &sharded(0));
    assert_eq!(hub.ranges(&shard(2)), ["", "bytes=1000-"]);
}

#[tokio::test]
async fn broken_transfers_resume_for_as_long_as_they_advance() {
    let (hub, machine) = hub_and_machine().await;
    hub.fail(&shard(2), (0..10).map(|_| Fault::Cut(100)));
    hub.fail("revision/main", [Fault::Status(503, "")]);
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
    assert_eq!(hub.ranges(&shard(2)).last().unwrap(), "bytes=1000-");
}

#[tokio::test]
async fn a_server_that_ignores_range_or_falls_silent_does_no_harm() {
    let hub = MockHub::start(&sharded(0)).await;
    let machine = Machine::tuned(&[("HF_ENDPOINT", &hub.url)], |config| {
        config.idle_timeout = Duration::from_secs(1)
    });
    hub.state().ignore_range = true;
    hub.fail(&shard(2), [Fault::Cut(100_000), Fault::Cut(10), Fault::Hold(200_000)]);
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
}

#[tokio::test]
async fn a_file_too_large_for_one_answer_comes_in_ranges() {
    let hub = MockHub::start(&sharded(0)).await;
    hub.state().longest_answer = Some(250_000);
    let machine =
        Machine::tuned(&[("HF_ENDPOINT", &hub.url)], |config| config.max_request_bytes = 250_000);
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
    assert_eq!(hub.ranges(&shard(2)), ["bytes=0-249999", "bytes=250000-499999", "bytes=500000-"]);
    assert_eq!(hub.ranges(&shard(1)), [""]);
}

#[tokio::test]
async fn corrupt_files_are_fetched_again_and_never_kept() {
    let (hub, machine) = hub_and_machine().await;
    for name in [&shard(2), "tokenizer.json", "config.json"] {
        hub.fail(name, [Fault::Corrupt]);
    }
    assert_holds(&machine.download().await.unwrap(), &sharded(0));

    let machine = Machine::online(&hub.url);
    hub.fail(&shard(2), (0..3).map(|_| Fault::Corrupt));
    assert_says(machine.download().await, &[&shard(2), "hash check"]);
    assert!(!machine.dir().join(shard(2)).exists() && machine.partial_length(&shard(2)) == 0);
}

#[tokio::test]
async fn leftovers_are_verified_and_strangers_set_aside() {
    let (hub, machine) = hub_and_machine().await;
    let (ours, theirs) = (sharded(0), sharded(1));
    let partial = |number| format!("{}.partial", shard(number));
    let leftovers = files(&[
        (&shard(1), &ours[&shard(1)]),
        (&shard(2), &theirs[&shard(2)]),
        (&partial(3), &ours[&shard(3)]),
        (&partial(4), &theirs[&shard(4)][..5000]),
        (&partial(6), &[0; 100_000]),
        (&shard(5), &ours[&shard(5)][..5000]),
    ]);
    write(&machine.dir(), &leftovers);
    let mut expected = ours;
    expected.insert(format!("{}.old", shard(2)), theirs[&shard(2)].clone());
    assert_holds(&machine.download().await.unwrap(), &expected);
    assert!(hub.ranges(&shard(1)).is_empty() && hub.ranges(&shard(3)).is_empty());
}

#[tokio::test]
async fn a_folder_that_the_user_converts_or_copies_is_theirs() {
    let (hub, machine) = hub_and_machine().await;
    let dir = machine.download().await.unwrap();
    let truncated = files(&[(&shard(2), &sharded(0)[&shard(2)][..5000])]);
    write(&dir, &truncated);
    assert_holds(&machine.download().await.unwrap(), &sharded(0));

    hub.state().seen.clear();
    write(&dir, &files(&[(&shard(2), &safetensors(&[("model.layers.0.mlp.weight", 8)], 0))]));
    assert_eq!(machine.download().await.unwrap(), dir);

    write(&dir, &truncated);
    std::fs::rename(&dir, machine.path("models/me--copy")).unwrap();
    assert_says(machine.hub.card("me/copy", &[]).await, &[&shard(2), "truncated"]);
    assert!(hub.state().seen.is_empty());
}

#[tokio::test]
async fn a_rate_limit_is_waited_out_and_other_failures_end() {
    let (hub, machine) = hub_and_machine().await;
    hub.fail(&shard(2), [Fault::Status(429, "RateLimit: \"resolvers\";r=0;t=1\r\n")]);
    let start = Instant::now();
    machine.download().await.unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));

    for (status, headers, tries, permanent) in
        [(500, "", 6, false), (429, "Retry-After: 9999\r\n", 1, false), (404, "", 1, true)]
    {
        let (hub, machine) = hub_and_machine().await;
        hub.fail(&shard(2), (0..20).map(|_| Fault::Status(status, headers)));
        let error = machine.download().await.unwrap_err();
        assert_eq!(
            (hub.ranges(&shard(2)).len(), error.is_permanent()),
            (tries, permanent),
            "{error}"
        );
        assert_says(Err::<(), _>(error), &[&shard(2), MODEL]);
    }
}

#[tokio::test]
async fn listed_names_cannot_leave_the_folder() {
    let (hub, machine) = hub_and_machine().await;
    let absolute = machine.path("config.json").display().to_string();
    let paths = [
        "../config.json",
        "../x.safetensors",
        &absolute,
        "1_Pooling/../../config.json",
        "..\\config.json",
        "a\0.jinja",
        ".exo-manifest.json",
    ];
    hub.state().extra_entries =
        paths.map(|path| json!({"type": "file", "path": path, "size": 1})).into();
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
    assert_eq!(
        (names(machine.home.path()), names(&machine.path("models"))),
        (vec!["models".into()], vec![FOLDER.into()])
    );
}

#[tokio::test]
async fn a_repository_that_is_no_model_is_refused_before_anything_is_written() {
    for (absent, words) in [
        ("config.json", "no config.json"),
        ("00003-of", "lacks model-00003"),
        ("safetensors", "no safetensors"),
    ] {
        let mut files = sharded(0);
        files.retain(|name, _| !name.contains(absent));
        let hub = MockHub::start(&files).await;
        let machine = Machine::online(&hub.url);
        assert_says(machine.download().await, &[MODEL, words]);
        assert!(!machine.dir().exists());
    }
}

#[tokio::test]
async fn a_model_too_large_for_the_disk_is_refused_up_front() {
    let hub = MockHub::start(&files(&[
        ("config.json", config().to_string().as_bytes()),
        ("tokenizer.json", b"{}"),
    ]))
    .await;
    let entry = |n| json!({"type": "file", "path": format!("w{n}.safetensors"), "size": 1u64 << 44, "oid": "0".repeat(64)});
    hub.state().extra_entries = (0..64).map(entry).collect();
    assert_says(
        Machine::online(&hub.url).download().await,
        &["not enough disk space", "EXO_MODELS_DIRS"],
    );
    assert!(hub.ranges("w0.safetensors").is_empty());
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_disk_that_fills_up_is_reported_and_not_retried() {
    let (hub, machine) = hub_and_machine().await;
    let partial = machine.dir().join(format!("{}.partial", shard(2)));
    std::fs::create_dir_all(machine.dir()).unwrap();
    std::os::unix::fs::symlink("/dev/full", &partial).unwrap();
    assert_says(machine.download().await, &["disk is full", &shard(2)]);
    assert_eq!(hub.ranges(&shard(2)).len(), 1);
    std::fs::remove_file(partial).unwrap();
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
}

#[tokio::test]
async fn downloaders_that_share_a_folder_fetch_each_shard_once() {
    let (hub, machine) = hub_and_machine().await;
    // File locks belong to open files, so separate `Hub`s contend exactly as processes do.
    let download = |_| async {
        Hub::new(machine.hub.config().clone()).download(&model(), &exo_hub::Need::All).await
    };
    for dir in futures::future::join_all((0..4).map(download)).await {
        assert_holds(&dir.unwrap(), &sharded(0));
    }
    assert!((1..=6).all(|number| hub.ranges(&shard(number)).len() == 1));
}

#[tokio::test]
async fn the_blocking_call_takes_ids_short_names_and_folders_and_can_cancel() {
    let (hub, machine) = hub_and_machine().await;
    hub.fail(&shard(2), [Fault::Hold(1000)]);
    let notebook = move || {
        let stop_midway = |progress: &exo_hub::DownloadProgress| match progress.files.get(&shard(2))
        {
            Some(file) if file.downloaded.in_bytes == 1000 => ControlFlow::Break(()),
            _ => ControlFlow::Continue(()),
        };
        assert_eq!(
            machine.hub.fetch_blocking(MODEL, stop_midway).unwrap_err().kind(),
            ErrorKind::Cancelled
        );
        let fetch = |name: &str| machine.hub.fetch_blocking(name, |_| ControlFlow::Continue(()));
        for name in [MODEL, "tiny-chat", machine.dir().to_str().unwrap()] {
            assert_holds(&fetch(name).unwrap(), &sharded(0));
        }
        assert_says(fetch("./absent"), &["not a folder"]);
    };
    tokio::task::spawn_blocking(notebook).await.unwrap();
}
