//! Tiny model folders, and a reply fed to one in chosen pieces.

use std::fs;

use exo_text::{Reply, TextError, TextModel};
use exo_types::generation::{Chat, Prompt, ToolCall, ToolCallDelta};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

pub const END: u32 = 256;
pub const PLAIN: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|eot|>{% endfor %}\
    {% if add_generation_prompt %}[assistant]{% endif %}";

pub fn seeded(cases: u32) -> ProptestConfig {
    let (rng_seed, failure_persistence) = (RngSeed::Fixed(7), None);
    ProptestConfig { cases, rng_seed, failure_persistence, ..ProptestConfig::default() }
}

#[test]
#[ignore = "the helper process of the other tests"]
fn sandbox() {
    exo_text::serve_sandbox()
}

pub fn allow_sandbox() {
    let arguments = ["--exact", "fixtures::sandbox", "--ignored"].map(Into::into);
    exo_text::set_sandbox_command(std::env::current_exe().unwrap().into(), arguments.to_vec());
}

pub fn load(files: &[(&str, &str)]) -> Result<TextModel, TextError> {
    allow_sandbox();
    let dir = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = dir.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    TextModel::load(dir.path())
}

pub fn added_token(id: usize, content: &str) -> Value {
    json!({"id": id, "content": content, "special": true, "normalized": false,
           "single_word": false, "lstrip": false, "rstrip": false})
}

/// A byte-level tokenizer: the 256 bytes, `<|eot|>`, and then the given pieces.
pub fn byte_tokenizer(pieces: &[&[u8]]) -> Value {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    let spell = |byte: &u8| match printable(byte) {
        true => char::from(*byte),
        false => char::from_u32(256 + (0..*byte).filter(|b| !printable(b)).count() as u32).unwrap(),
    };
    let mut vocab = Map::new();
    let names = (0..=255).map(|byte| spell(&byte).to_string()).chain(["<|eot|>".to_owned()]);
    for name in names.chain(pieces.iter().map(|piece| piece.iter().map(spell).collect())) {
        let id = vocab.len();
        vocab.entry(name).or_insert(id.into());
    }
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false,
                       "use_regex": false});
    json!({
        "added_tokens": [added_token(END as usize, "<|eot|>")],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub fn model(template: &str) -> TextModel {
    model_with(template, &[])
}

pub fn model_with(template: &str, pieces: &[&[u8]]) -> TextModel {
    let tokenizer = byte_tokenizer(pieces).to_string();
    let config = ("config.json", r#"{"eos_token_id": 256}"#);
    load(&[("tokenizer.json", &tokenizer), ("chat_template.jinja", template), config]).unwrap()
}

pub fn chat(messages: Value) -> Chat {
    Chat { messages: serde_json::from_value(messages).unwrap(), ..Chat::default() }
}

pub fn question() -> Chat {
    chat(json!([{"role": "user", "content": "Hi"}]))
}

pub fn with_tool(chat: Chat, properties: Value) -> Chat {
    let parameters = json!({"type": "object", "properties": properties});
    let function = json!({"name": "find", "description": "Finds.", "parameters": parameters});
    Chat { tools: vec![json!({"type": "function", "function": function})], ..chat }
}

#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub text: String,
    pub reasoning: String,
    /// Names and arguments.
    pub calls: Vec<(String, Value)>,
    pub stop: Option<String>,
}

/// Also checks that the deltas of the calls add up to them.
pub fn collect(mut reply: Reply, tokens: impl IntoIterator<Item = u32>) -> Outcome {
    let mut outcome = Outcome::default();
    let mut deltas = Vec::new();
    for token in tokens {
        let piece = reply.push(token);
        outcome.text += &piece.text;
        outcome.reasoning += &piece.reasoning;
        deltas.extend(piece.tool_calls);
        outcome.stop = outcome.stop.or(piece.stop_sequence);
    }
    let tail = reply.finish();
    outcome.text += &tail.text;
    outcome.reasoning += &tail.reasoning;
    deltas.extend(tail.call_deltas);
    assert_eq!(add_up(deltas), tail.tool_calls);
    assert_eq!(tail.has_incomplete_call, tail.tool_calls.iter().any(|call| call.incomplete));
    let calls = tail.tool_calls.into_iter();
    outcome.calls = calls.map(|c| (c.name, serde_json::from_str(&c.arguments).unwrap())).collect();
    outcome
}

fn add_up(deltas: Vec<ToolCallDelta>) -> Vec<ToolCall> {
    let mut calls: Vec<ToolCall> = Vec::new();
    for ToolCallDelta { index, id, name, arguments } in deltas {
        match name {
            Some(name) => calls.push(ToolCall { id, name, arguments, incomplete: false }),
            None => {
                assert_eq!(id, None);
                calls.last_mut().unwrap().arguments += &arguments;
            }
        }
        assert_eq!(index as usize, calls.len() - 1);
    }
    for call in &mut calls {
        call.incomplete = call.arguments.ends_with(", \"_incomplete\": true}");
    }
    calls
}

pub fn reply(model: &TextModel, chat: &Chat, stop: &[String]) -> Reply {
    Reply::new(&model.prepare(&Prompt::Chat(chat.clone()), 1 << 20).unwrap(), stop, false)
}

/// The model writes `output` a byte at a time, and ends its turn.
pub fn read(model: &TextModel, chat: &Chat, output: &str) -> Outcome {
    collect(reply(model, chat, &[]), output.bytes().map(u32::from).chain([END]))
}

/// The model writes `output` in tokens whose lengths cycle through `lengths`.
pub fn read_cut(
    template: &str,
    chat: &Chat,
    stop: &[String],
    mut output: &[u8],
    lengths: &[usize],
) -> Outcome {
    let mut pieces = Vec::new();
    for &length in lengths.iter().cycle() {
        if output.is_empty() {
            break;
        }
        pieces.push(output.split_off(..length.min(output.len())).unwrap());
    }
    let model = model_with(template, &pieces);
    let id = |piece: &&[u8]| (0..).find(|&id| model.token_bytes(id) == *piece).unwrap();
    collect(reply(&model, chat, stop), pieces.iter().map(id).chain([END]))
}

pub fn lengths() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(1..14usize, 1..9)
}
