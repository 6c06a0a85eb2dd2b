use exo_types::json::{Camel, from_value};
use exo_types::*;
use serde::Serialize;
use serde_json::{Value, json};

pub fn camel(value: &impl Serialize) -> Value {
    serde_json::to_value(Camel(value)).unwrap()
}

fn shard() -> Shard {
    Shard::whole(ModelCard::new("a_b/c_d".parse().unwrap(), 100, 2, 8).into())
}

#[test]
fn only_field_names_change_style() {
    let mut progress = DownloadProgress::default();
    progress.files.insert("tokenizer_config.json".into(), DownloadProgress::default());
    let download = Download {
        node_id: "node_a".into(),
        shard_metadata: shard(),
        model_directory: String::new(),
        kind: DownloadKind::Ongoing { download_progress: progress },
    };
    let params = json!({"max_output_tokens": 1, "tools": [{"snake_key": 1, "camelKey": 2}]});
    let task = json!({"TextGeneration": {
        "taskId": "task_a", "taskStatus": "Running", "instanceId": "i", "commandId": "c",
        "taskParams": params, "errorType": null, "errorMessage": null,
    }});
    let mut state = State::default();
    state.downloads.insert("node_a".into(), vec![download.into()]);
    state.tasks.insert("task_a".into(), from_value(&task).unwrap());

    let written = camel(&state);
    let progress = &written["downloads"]["node_a"][0]["DownloadOngoing"]["downloadProgress"];
    assert_eq!(progress["files"]["tokenizer_config.json"]["total"], json!({"inBytes": 0}));
    assert_eq!(written["tasks"]["task_a"], task);
    assert_eq!(from_value::<State>(&written).unwrap(), state);
    let plain = serde_json::to_value(&state).unwrap();
    assert_eq!(plain["last_event_applied_idx"], -1);
    assert_eq!(from_value::<State>(&plain).unwrap(), state);
    assert_eq!(serde_json::from_value::<State>(plain).unwrap(), state);
}

#[test]
fn an_address_is_snake_case_in_both_styles() {
    let edge = Edge::socket("[fd00::1]:80".parse().unwrap());
    let address = json!({
        "address": "/ip6/fd00::1/tcp/80", "address_type": "ip6", "ip_address": "fd00::1", "port": 80,
    });
    assert_eq!(camel(&edge), json!({"sinkMultiaddr": address}));
    assert_eq!(from_value::<Edge>(&camel(&edge)).unwrap(), edge);
}

#[test]
fn a_union_without_its_wrapper_is_known_by_its_fields() {
    let status = |value| from_value::<RunnerStatus>(&value).unwrap();
    assert_eq!(status(json!({})), RunnerStatus::Idle);
    assert_eq!(status(json!({"errorMessage": "x"})), RunnerStatus::failed("x", false));
    assert_eq!(camel(&RunnerStatus::Idle), json!({"RunnerIdle": {}}));

    let mut bare = camel(&shard())["PipelineShardMetadata"].take();
    assert_eq!(from_value::<Shard>(&bare).unwrap(), shard());
    bare["tensorShares"] = json!([1]);
    let kind = ShardKind::Tensor { tensor_shares: Some(vec![1]) };
    assert_eq!(from_value::<Shard>(&bare).unwrap().kind, kind);

    let memory = NodeInfo::MemoryUsage(MemoryUsage::default());
    assert_eq!(camel(&memory)["ramTotal"], json!({"inBytes": 0}));
    assert_eq!(from_value::<NodeInfo>(&camel(&memory)).unwrap(), memory);
}

#[test]
fn added_fields_and_fault_injection_are_ignored() {
    let mut value = camel(&shard());
    let fields = &mut value["PipelineShardMetadata"];
    fields["fromALaterRelease"] = json!([1]);
    fields["kind"] = json!("other");
    fields["immediateException"] = json!(true);
    fields["shouldTimeout"] = json!(5.0);
    assert_eq!(camel(&from_value::<Shard>(&value).unwrap()), camel(&shard()));
}

#[test]
fn an_error_names_its_cause() {
    let failure = |value| from_value::<Event>(&value).unwrap_err().to_string();
    let mut card = camel(&shard().model_card);
    card["nLayers"] = json!("2");
    let message = failure(json!({"CustomModelCardAdded": {"event_id": "e", "model_card": card}}));
    assert!(message.starts_with("model_card: n_layers: invalid type"), "{message}");
    assert!(failure(json!({"Novel": {"event_id": "e"}})).contains("unknown variant `Novel`"));
    assert!(failure(json!({"NodeTimedOut": {"event_id": "e"}})).contains("`node_id`"));
    assert!(failure(json!([])).contains("expected an object"));
    assert!(from_value::<NodeInfo>(&json!({"unheard_of": 1})).is_err());
}

#[test]
fn times_are_written_as_exo_writes_them() {
    let when = Timestamp::from_unix_micros(1_767_225_600_123_000);
    assert_eq!(camel(&when), "2026-01-01T00:00:00.123000Z");
    assert_eq!(camel(&Timestamp::default()), "1970-01-01T00:00:00Z");
    let kind =
        EventKind::NodeGatheredInfo { node_id: "n".into(), when, info: NodeInfo::NodeConfig };
    let event = Event { event_id: "e".into(), kind };
    let written = serde_json::to_value(&event).unwrap();
    assert_eq!(written["NodeGatheredInfo"]["when"], "2026-01-01 00:00:00.123000+00:00");
    assert_eq!(serde_json::from_value::<Event>(written).unwrap(), event);
}
