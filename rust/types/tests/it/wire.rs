//! Every message of exo's contract is read and written back unchanged, in both key styles.
//!
//! `wire.json` spells them out in snake_case. In it, `"$name"` stands for that entry of `parts`.
//! `tests/test_recordings.py` makes the comparison with messages recorded from exo.

use std::fmt::Debug;

use exo_types::json::from_value;
use exo_types::{Command, Event, Instance, NodeInfo, State};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::json::camel;

/// Fields whose contents keep their keys in camelCase messages too.
const VERBATIM: [&str; 4] = ["task_params", "sink_multiaddr", "chunk", "traces"];

fn fixture(section: &str) -> Value {
    let file: Value = serde_json::from_str(include_str!("wire.json")).unwrap();
    expand(&file[section], &file["parts"])
}

fn expand(value: &Value, parts: &Value) -> Value {
    match value {
        Value::String(text) if text.starts_with('$') => {
            expand(parts.get(&text[1..]).expect("a part of that name"), parts)
        }
        Value::Array(items) => items.iter().map(|item| expand(item, parts)).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, field)| (key.clone(), expand(field, parts))).collect()
        }
        _ => value.clone(),
    }
}

/// Takes every key for a field's name, so the ids that are keys in the fixture have no underscore.
fn in_camel_case(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(in_camel_case).collect(),
        Value::Object(fields) => {
            let convert = |(key, field): (&String, &Value)| {
                let is_verbatim = VERBATIM.contains(&key.as_str());
                (camel_key(key), if is_verbatim { field.clone() } else { in_camel_case(field) })
            };
            fields.iter().map(convert).collect()
        }
        _ => value.clone(),
    }
}

fn camel_key(key: &str) -> String {
    let mut words = key.split('_');
    let mut joined = words.next().unwrap().to_owned();
    for word in words {
        joined += &word[..1].to_uppercase();
        joined += &word[1..];
    }
    joined
}

fn assert_round_trips<T: Serialize + DeserializeOwned + PartialEq + Debug>(snake: &Value) {
    let read: T = serde_json::from_value(snake.clone()).unwrap();
    assert_eq!(&serde_json::to_value(&read).unwrap(), snake);
    assert_eq!(camel(&read), in_camel_case(snake));
    assert_eq!(from_value::<T>(snake).unwrap(), read);
    assert_eq!(from_value::<T>(&in_camel_case(snake)).unwrap(), read);
}

/// The messages of a section that lists each variant's own fields, with their common id added.
fn messages(section: &str, id_field: &str) -> Vec<Value> {
    let variants = fixture(section);
    let message = |(name, fields): (&String, &Value)| {
        let mut fields = fields.clone();
        fields[id_field] = json!("id");
        json!({name: fields})
    };
    variants.as_object().unwrap().iter().map(message).collect()
}

#[test]
fn a_state_with_every_field_round_trips() {
    assert_round_trips::<State>(&fixture("state"));
}

#[test]
fn every_event_round_trips() {
    let events = messages("events", "event_id");
    assert_eq!(events.len(), 22);
    events.iter().for_each(assert_round_trips::<Event>);
}

#[test]
fn every_report_of_a_node_round_trips() {
    let reports = fixture("node_info");
    let reports = reports.as_array().unwrap();
    assert_eq!(reports.len(), 12);
    reports.iter().for_each(assert_round_trips::<NodeInfo>);
}

#[test]
fn every_command_round_trips() {
    let commands = messages("commands", "command_id");
    assert_eq!(commands.len(), 18);
    commands.iter().for_each(assert_round_trips::<Command>);
}

#[test]
fn an_instance_is_read_without_its_wrapper() {
    let parts = in_camel_case(&fixture("parts"));
    for (part, wrapper) in [("ring", "MlxRingInstance"), ("jaccl", "MlxJacclInstance")] {
        let bare: Instance = from_value(&parts[part][wrapper]).unwrap();
        assert_eq!(camel(&bare), parts[part]);
    }
}
