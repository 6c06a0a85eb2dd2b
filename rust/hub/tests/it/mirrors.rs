//! Servers that have only part of the Hub's API.

use exo_hub::ErrorKind;

use crate::fixtures::*;
use crate::mock_hub::{Fault, MockHub, hub_and_machine};

const NESTED: &str = "encoding/encoding_dsv32.py";

/// Takes a path and its query.
type Unserved = fn(&str) -> bool;

fn lists_commit(target: &str) -> bool {
    target.contains("tree/0000")
}

#[tokio::test]
async fn any_one_way_of_listing_gives_every_file_pinned_and_checked() {
    let mirrors: [Unserved; 5] = [
        |target| lists_commit(target) && target.contains("recursive=true"),
        |target| target.contains("recursive=true") || target.contains("revision/"),
        |target| lists_commit(target) && (target.contains("=true") || target.contains("encoding")),
        |target| lists_commit(target) || target.contains("revision/"),
        |target| target.contains("tree/"),
    ];
    let mut repository = sharded(0);
    repository.insert(NESTED.into(), b"pass".to_vec());
    for (number, unserved) in mirrors.into_iter().enumerate() {
        let hub = MockHub::start(&repository).await;
        hub.state().unserved = Some(unserved);
        // The first is spent on a HEAD, where the listing has no hashes.
        hub.fail(&shard(2), [Fault::Corrupt, Fault::Corrupt]);
        let machine = Machine::online(&hub.url);
        let dir = machine.download().await.unwrap_or_else(|error| panic!("{number}: {error}"));
        for (name, data) in &repository {
            assert!(std::fs::read(dir.join(name)).unwrap() == *data, "{number}: {name}");
        }
        let state = hub.state();
        let mut fetched = state.seen.iter().filter(|seen| seen.method == "GET");
        assert!(fetched.all(|seen| !seen.target.contains("resolve/main")), "{number}");
    }
}

#[tokio::test]
async fn a_listing_of_a_branch_that_has_moved_is_not_used() {
    let (hub, machine) = hub_and_machine().await;
    hub.state().unserved = Some(lists_commit);
    hub.state().pushed_while_listing = Some(sharded(1));
    let error = machine.download().await.unwrap_err();
    assert!(!error.is_permanent() && error.to_string().contains("changed while"), "{error}");
    assert_holds(&machine.download().await.unwrap(), &sharded(1));
}

#[tokio::test]
async fn a_bare_mirror_still_gives_a_revision_and_hashes() {
    let (hub, machine) = hub_and_machine().await;
    let storage = MockHub::start(&sharded(0)).await;
    hub.state().bare_mirror = true;
    hub.state().storage = Some(storage.url.clone());
    storage.fail(&shard(2), [Fault::Corrupt]);
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
    assert!(
        hub.state()
            .seen
            .iter()
            .all(|seen| seen.method == "HEAD" || !seen.target.contains("resolve/main"))
    );
}

#[tokio::test]
async fn the_length_of_a_redirect_is_not_taken_for_its_files() {
    let (hub, machine) = hub_and_machine().await;
    let storage = MockHub::start(&sharded(0)).await;
    hub.state().unserved = Some(|target| target.contains("tree/"));
    hub.state().storage = Some(storage.url.clone());
    hub.state().bare_redirects = true;
    assert_holds(&machine.download().await.unwrap(), &sharded(0));
}

#[tokio::test]
async fn a_mirror_that_answers_with_another_commit_is_refused() {
    let (hub, machine) = hub_and_machine().await;
    hub.state().revisions.push(sharded(1));
    let first = format!("{MODEL}@{}", "0".repeat(40));
    assert_says(machine.hub.card(&first, &[]).await, &["another commit", "0001"]);
}

#[tokio::test]
async fn a_repository_that_was_found_is_never_called_missing() {
    let cases: [(Unserved, &str); 2] = [
        (|target| target.contains("/api/"), "?recursive=true answered 404"),
        (|target| target.contains("0/config.json"), "/config.json answered 404"),
    ];
    for (unserved, request) in cases {
        let (hub, machine) = hub_and_machine().await;
        hub.state().unserved = Some(unserved);
        let described = machine.hub.card(MODEL, &[]).await.unwrap_err();
        for error in [described, machine.download().await.unwrap_err()] {
            let message = error.to_string();
            assert_eq!(error.kind(), ErrorKind::Invalid, "{message}");
            assert!(message.contains(&format!("GET {}/", hub.url)), "{message}");
            assert!(message.contains(request), "{message}");
            assert!(
                !message.contains("was not found") && !message.contains("HF_TOKEN"),
                "{message}"
            );
        }
    }
}

#[tokio::test]
async fn a_missing_repository_is_reported_with_its_request_and_no_password() {
    let hub = MockHub::start(&sharded(0)).await;
    let machine = Machine::online(&hub.url.replace("//", "//me:hunter2@"));
    let error = machine.hub.card("acme/absent", &[]).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    let request = format!("GET {}/api/models/acme/absent/revision/main answered 404", hub.url);
    assert_says(Err::<(), _>(error), &["acme/absent was not found", &request, "HF_TOKEN"]);
}
