//! The limits on a body and on a request.

use exo_types::generation::body::{BodyFault, BodyLimits, count_values};
use exo_types::generation::{Chat, GenerationRequest, MAX_JSON_DEPTH, Prompt};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn any_json() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e9..1e9).prop_map(Value::from),
        r#"[\[\]{}",:\\é]{0,6}"#.prop_map(Value::from),
    ];
    leaf.prop_recursive(5, 60, 5, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
            prop::collection::btree_map(r#"[\[{"]{0,3}"#, inner, 0..5).prop_map(|it| json!(it)),
        ]
    })
}

/// The least limits that `value` is within.
fn measure(value: &Value) -> BodyLimits {
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter().map(measure).collect(),
        Value::Object(members) => members.values().map(measure).collect(),
        _ => return BodyLimits { depth: 0, containers: 0, members: 0, values: 1, token_ids: 0 },
    };
    let own_members = value.as_object().map_or(0, |members| members.len());
    BodyLimits {
        depth: 1 + children.iter().map(|child| child.depth).max().unwrap_or(0),
        containers: 1 + children.iter().map(|child| child.containers).sum::<usize>(),
        members: children.iter().map(|child| child.members).fold(own_members, usize::max),
        values: 1 + children.iter().map(|child| child.values).sum::<usize>(),
        token_ids: 0,
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn each_limit_is_exact(value in any_json()) {
        let value = json!({"all": value});
        let (text, exact) = (value.to_string(), measure(&value));
        let count = |limits| count_values(text.as_bytes(), limits);
        assert_eq!(count(exact), Ok(exact.values));
        let (depth, containers, values) = (exact.depth - 1, exact.containers - 1, exact.values - 1);
        assert_eq!(count(BodyLimits { depth, ..exact }), Err(BodyFault::Depth(depth)));
        assert_eq!(count(BodyLimits { values, ..exact }), Err(BodyFault::Values(values)));
        let fault = BodyFault::Containers(containers);
        assert_eq!(count(BodyLimits { containers, ..exact }), Err(fault));
        let members = exact.members - 1;
        assert_eq!(count(BodyLimits { members, ..exact }), Err(BodyFault::Members(members)));
        let cut = count_values(&text.as_bytes()[..text.len() - 1], exact);
        assert!(matches!(cut, Err(BodyFault::Syntax(_))));
    }
}

#[test]
fn token_ids_have_a_limit_of_their_own() {
    let limits = BodyLimits { depth: 2, containers: 2, members: 2, values: 3, token_ids: 4 };
    let count = |text: &str| count_values(text.as_bytes(), limits);
    assert_eq!(count(r#"{"n": 1, "prompt": [1, 2, 3, 4]}"#), Ok(7));
    assert_eq!(count("[1, 2, 3, 4, 5]"), Err(BodyFault::TokenIds(4)));
    assert_eq!(count("[-1, 0.5, null]"), Err(BodyFault::Values(3)));
}

fn nested(levels: usize) -> Value {
    (0..levels).fold(json!(1), |inner, _| json!({"a": inner}))
}

fn requests(value: &Value) -> [GenerationRequest; 3] {
    let chat = |messages, tools| {
        GenerationRequest::new("m", Prompt::Chat(Chat { messages, tools, ..Chat::default() }))
    };
    let plain = chat(vec![json!({})], Vec::new());
    [
        chat(vec![value.clone()], Vec::new()),
        chat(vec![json!({})], vec![value.clone()]),
        GenerationRequest { json_schema: Some(value.clone()), ..plain },
    ]
}

#[test]
fn only_what_a_runner_can_parse_is_valid() {
    for request in requests(&nested(MAX_JSON_DEPTH)) {
        request.validate().unwrap();
        let line = json!({"generate": {"request": request}}).to_string();
        serde_json::from_str::<Value>(&line).unwrap();
    }
    let refused = requests(&nested(MAX_JSON_DEPTH + 1));
    let fields = refused.map(|request| request.validate().unwrap_err().param.unwrap());
    assert_eq!(fields, ["messages", "tools", "json_schema"]);
}

#[test]
fn bench_is_both_of_its_successors() {
    let read = |field: &str| {
        let given = json!({"model": "m", "prompt": {"text": ""}, field: true});
        let request: GenerationRequest = serde_json::from_value(given).unwrap();
        (request.ignores_eos(), request.has_raw_output())
    };
    let meanings = ["ignore_eos", "raw_output", "bench"].map(read);
    assert_eq!(meanings, [(true, false), (false, true), (true, true)]);
}
