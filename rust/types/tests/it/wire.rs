//! Against replies recorded from exo. These tests pass trivially where the recordings are absent.

use std::fs;

use exo_types::json::from_value;
use exo_types::{Command, Event, Instance, State};
use serde_json::Value;

use crate::json::camel;

fn recorded(path: &str) -> Vec<Value> {
    let path = format!("{}/../../../shared/exo-contract/{path}", env!("CARGO_MANIFEST_DIR"));
    let text = fs::read_to_string(path).unwrap_or_default();
    serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect()
}

#[test]
fn states_round_trip() {
    let names =
        ["empty", "mid_download", "one_node_generating", "one_node_ready", "two_nodes_pipeline"];
    let samples = names.iter().flat_map(|name| recorded(&format!("wire/state_{name}.json")));
    let vectors = recorded("vectors/reducer.jsonl").into_iter().map(|mut v| v["state"].take());
    for state in samples.map(|mut sample| sample["response"].take()).chain(vectors) {
        assert_eq!(camel(&from_value::<State>(&state).unwrap()), state);
    }
}

#[test]
fn events_round_trip() {
    let (samples, vectors) =
        (recorded("wire/events_sample.json"), recorded("vectors/reducer.jsonl"));
    let sampled = samples.iter().flat_map(|sample| sample["response"].as_array().unwrap());
    let indexed = vectors.iter().flat_map(|vector| vector["events"].as_array().unwrap());
    for event in sampled.chain(indexed.map(|indexed| &indexed["event"])) {
        let read: Event = serde_json::from_value(event.clone()).unwrap();
        assert_eq!(&serde_json::to_value(&read).unwrap(), event);
        assert_eq!(from_value::<Event>(&camel(&read)).unwrap(), read);
    }
}

#[test]
fn commands_and_instances_round_trip() {
    for vector in recorded("vectors/placement.jsonl") {
        let command: Command = from_value(&vector["command"]).unwrap();
        assert_eq!(serde_json::to_value(command).unwrap(), vector["command"]);
        if let Some(wrapped) = vector["result"].as_object() {
            let bare: Instance = from_value(wrapped.values().next().unwrap()).unwrap();
            assert_eq!(camel(&bare), vector["result"]);
        }
    }
}
