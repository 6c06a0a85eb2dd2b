//! The lenient reader, on damaged copies of the messages in `it/wire.json`. `PROPTEST_CASES` makes
//! a run longer.

use std::fmt::Debug;
use std::sync::LazyLock;

use exo_types::json::{from_str, from_value, to_camel};
use exo_types::{Command, Event, NodeInfo, State};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

/// The state, and every event, command and report.
static MESSAGES: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let mut file: Value = serde_json::from_str(include_str!("it/wire.json")).unwrap();
    let parts = file["parts"].take();
    expand(&mut file, &parts);
    let mut messages = file["node_info"].as_array().unwrap().clone();
    messages.extend(vec![file["state"].clone(); 8]);
    for (section, id_field) in [("events", "event_id"), ("commands", "command_id")] {
        for (name, fields) in file[section].as_object_mut().unwrap() {
            fields[id_field] = json!("id");
            messages.push(json!({name: fields}));
        }
    }
    messages
});

fn children(value: &mut Value) -> Vec<&mut Value> {
    match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(fields) => fields.values_mut().collect(),
        _ => Vec::new(),
    }
}

fn expand(value: &mut Value, parts: &Value) {
    while let Some(name) = value.as_str().and_then(|text| text.strip_prefix('$')) {
        *value = parts[name].clone();
    }
    children(value).into_iter().for_each(|child| expand(child, parts));
}

#[derive(Clone, Debug)]
enum Damage {
    Replace(Value),
    DropFirstField,
    /// Takes a union out of its wrapper, so that its variant must be guessed.
    Unwrap,
}

fn damage() -> impl Strategy<Value = Damage> {
    let values = json!([
        null, true, 0, -1, 0.5, 1e308, u64::MAX, i64::MIN, 65_536, "", "界", "../x", "/ip4//tcp/",
        "0000-00-00T00:00:00Z", [], [[]], [null], {}, {"": {}}, {"É": {}}, {"kind": 1},
    ]);
    prop_oneof![
        3 => select(values.as_array().unwrap().clone()).prop_map(Damage::Replace),
        1 => Just(Damage::DropFirstField),
        1 => Just(Damage::Unwrap),
    ]
}

fn apply(value: &mut Value, path: &[Index], damage: Damage) {
    let mut inner = children(value);
    if let Some((step, rest)) = path.split_first().filter(|_| !inner.is_empty()) {
        let child = inner.swap_remove(step.index(inner.len()));
        return apply(child, rest, damage);
    }
    let first = value.as_object().and_then(|fields| fields.keys().next().cloned());
    match (damage, first) {
        (Damage::Replace(other), _) => *value = other,
        (Damage::DropFirstField, Some(key)) => drop(value.as_object_mut().unwrap().remove(&key)),
        (Damage::Unwrap, Some(key)) => *value = value[&key].take(),
        (_, None) => {}
    }
}

/// What one node has accepted, the nodes that it tells must be able to read.
fn assert_is_stable<T: Serialize + DeserializeOwned + PartialEq + Debug>(message: &Value) {
    let Ok(read) = from_value::<T>(message) else { return };
    let camel = to_camel(&read).unwrap();
    assert_eq!(from_str::<T>(&camel).expect(&camel), read);
    let snake = serde_json::to_string(&read).unwrap();
    assert_eq!(serde_json::from_str::<T>(&snake).expect(&snake), read);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fuzz_a_damaged_message_is_refused_or_round_trips(
        which: Index,
        damages in prop::collection::vec(
            (prop::collection::vec(any::<Index>(), 0..10), damage()), 1..3),
    ) {
        let mut message = which.get(&MESSAGES).clone();
        for (path, damage) in damages {
            apply(&mut message, &path, damage);
        }
        assert_is_stable::<State>(&message);
        assert_is_stable::<Event>(&message);
        assert_is_stable::<Command>(&message);
        assert_is_stable::<NodeInfo>(&message);
    }
}
