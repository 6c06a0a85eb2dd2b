use std::path::PathBuf;

use exo_hub::{Dirs, Located};

use crate::fixtures::*;

#[test]
fn exos_folders_follow_the_platform_and_the_environment() {
    let data = |os, vars: &[(&str, &str)]| {
        let var = |name: &str| {
            [("HOME", "/h")].iter().chain(vars).find(|(key, _)| *key == name).map(|(_, v)| v.into())
        };
        Dirs::from_vars(var, os).data
    };
    assert_eq!(data("linux", &[]), PathBuf::from("/h/.local/share/exo"));
    assert_eq!(
        data("linux", &[("XDG_DATA_HOME", "/d"), ("EXO_HOME", "")]),
        PathBuf::from("/d/exo")
    );
    assert_eq!(data("macos", &[("XDG_DATA_HOME", "/d")]), PathBuf::from("/h/.exo"));
    for (home, expected) in [("two", "/h/two"), ("~/two", "/h/two"), ("/two", "/two")] {
        assert_eq!(data("linux", &[("EXO_HOME", home)]), PathBuf::from(expected));
    }
}

#[test]
fn a_model_is_complete_only_with_its_config_tokenizer_and_every_shard() {
    for indexed in [true, false] {
        for absent in ["nothing", "config.json", "tokenizer.json", &shard(3)] {
            let (machine, mut files) = (Machine::offline(), sharded(0));
            files.retain(|name, _| name != absent && (indexed || name != INDEX));
            write(&machine.dir(), &files);
            assert_eq!(
                machine.hub.folders().find(&model()).is_some(),
                absent == "nothing",
                "{absent}"
            );
        }
    }
}

#[test]
fn read_only_roots_come_first_and_are_never_changed() {
    let machine = Machine::with(&[
        ("EXO_MODELS_READ_ONLY_DIRS", "~/none::~/shared"),
        ("EXO_MODELS_DIRS", "~/shared"),
    ]);
    let (folders, shared) = (machine.hub.folders(), machine.path("shared").join(FOLDER));
    write(&shared, &sharded(0));
    write(&machine.dir(), &sharded(0));
    assert_eq!(folders.find(&model()), Some(Located { dir: shared.clone(), read_only: true }));
    folders.delete(&model()).unwrap();
    assert!(!machine.dir().exists());
    assert_says(folders.delete(&model()), &["only reads"]);
    assert_holds(&shared, &sharded(0));
}

#[test]
fn deleting_a_linked_folder_keeps_its_target() {
    let machine = Machine::offline();
    write(&machine.path("elsewhere"), &sharded(0));
    std::fs::create_dir(machine.path("models")).unwrap();
    std::os::unix::fs::symlink(machine.path("elsewhere"), machine.dir()).unwrap();
    machine.hub.folders().delete(&model()).unwrap();
    assert_eq!(machine.hub.folders().holding(&model()), None);
    assert_holds(&machine.path("elsewhere"), &sharded(0));
}

#[tokio::test]
async fn the_hugging_face_cache_is_used_in_place() {
    let machine = Machine::offline();
    let repository = machine.path(".cache/huggingface/hub").join(format!("models--{FOLDER}"));
    write(&repository.join("blobs"), &sharded(0));
    write(&repository, &files(&[("refs/main", b"bbb\n"), ("snapshots/aaa/config.json", b"{}")]));
    let snapshot = repository.join("snapshots/bbb");
    std::fs::create_dir(&snapshot).unwrap();
    for name in sharded(0).keys() {
        std::os::unix::fs::symlink(format!("../../blobs/{name}"), snapshot.join(name)).unwrap();
    }
    assert_eq!(machine.download().await.unwrap(), snapshot);
    let holding = machine.hub.folders().holding(&model()).unwrap();
    assert_eq!(holding.total, sharded(0).values().map(|data| data.len() as u64).sum::<u64>());
    assert!(holding.complete && holding.folder.read_only);
    assert_eq!(machine.hub.resolve("tiny-chat", &[]).unwrap().model_id, model());
}
