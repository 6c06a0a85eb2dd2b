use base64::prelude::{BASE64_STANDARD, Engine};
use exo_text::{Reply, TextModel};
use exo_types::generation::{ErrorKind, Prompt};
use serde_json::json;

use crate::fixtures::*;

fn load_with(files: &[(&str, &str)]) -> Result<TextModel, exo_text::TextError> {
    let tokenizer = byte_tokenizer(&[]).to_string();
    load(&[&[("tokenizer.json", tokenizer.as_str())], files].concat())
}

/// Llama 2's kind: a BOS, a space before the first word, and bytes for unknown characters.
fn sentencepiece() -> TextModel {
    let names = ["<s>", "▁", "a", "▁a", "<0xC3>", "<0xA9>"];
    let vocab: serde_json::Map<_, _> =
        names.iter().zip(0..).map(|(name, id)| (name.to_string(), json!(id))).collect();
    let (bos, text) = (
        json!({"SpecialToken": {"id": "<s>", "type_id": 0}}),
        json!({"Sequence": {"id": "A", "type_id": 0}}),
    );
    let tokenizer = json!({
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [added_token(0, "<s>")],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
        "post_processor": {"type": "TemplateProcessing", "single": [bos, text], "pair": [text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "vocab": vocab, "merges": ["▁ a"], "byte_fallback": true},
    });
    let config = json!({"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}a"});
    let (tokenizer, config) = (tokenizer.to_string(), config.to_string());
    load(&[("tokenizer.json", &tokenizer), ("tokenizer_config.json", &config)]).unwrap()
}

#[test]
fn a_prompt_has_exactly_one_bos() {
    let model = sentencepiece();
    for prompt in [Prompt::Chat(question()), Prompt::Text("a".into()), Prompt::Text("<s>a".into())]
    {
        assert_eq!(model.prepare(&prompt, 9).unwrap().tokens, [0, 3]);
    }
}

#[test]
fn sentencepiece_drops_its_leading_space_only_at_the_start_of_a_turn() {
    let model = sentencepiece();
    let tokens = model.encode("aé a", false).unwrap();
    assert_eq!(tokens, [3, 4, 5, 3]);
    assert_eq!(model.decode(&tokens), "aé a");
    for (prompt, text) in [(Prompt::Chat(question()), "aé a"), (Prompt::Text("a".into()), " aé a")]
    {
        let reply = Reply::new(&model.prepare(&prompt, 9).unwrap(), &[], false);
        assert_eq!(collect(reply, tokens.clone()).text, text);
    }
}

#[test]
fn every_byte_has_its_token_and_padding_has_none() {
    let model = model(PLAIN);
    assert!((0..=255).all(|byte| model.token_bytes(byte.into()) == [byte]));
    assert_eq!(model.vocab_size(), 257);
    assert!(model.token_bytes(257).is_empty() && model.token_bytes(u32::MAX).is_empty());
}

#[test]
fn tiktoken_merges_by_rank_within_kimis_words() {
    let merged =
        ["bc", "ab", "abc", "12", "123", "1234", "dB"].map(|text| text.as_bytes().to_vec());
    let tokens = (0..=255).map(|byte| vec![byte]).chain(merged);
    let lines =
        tokens.zip(0..).map(|(token, rank)| format!("{} {rank}\n", BASE64_STANDARD.encode(token)));
    let config = r#"{"eos_token": "[EOS]", "added_tokens_decoder": {"265": {"content": "[EOS]"}}}"#;
    let ranks: String = lines.collect();
    let model = load(&[("tiktoken.model", &ranks), ("tokenizer_config.json", config)]).unwrap();
    let text = "abcdB1234界[EOS]";
    let tokens = model.encode(text, true).unwrap();
    assert_eq!(tokens, [258, 100, 66, 260, 52, 0xe7, 0x95, 0x8c, 265]);
    assert_eq!(model.decode(&tokens), text);
    assert_eq!((model.stop_tokens(), model.vocab_size()), (&[265][..], 263 + 256));
}

#[test]
fn stop_tokens_come_from_every_file() {
    let model = load_with(&[
        (
            "config.json",
            r#"{"limit": [-Infinity, "\"NaN\\"], "eos_token_id": 1, "text_config": {"eos_token_id": 2}}"#,
        ),
        ("generation_config.json", "\u{feff}{\"eos_token_id\": [3, 1, 70000]}"),
        ("tokenizer_config.json", r#"{"eos_token": "A"}"#),
        ("chat_template.jinja", PLAIN),
    ]);
    assert_eq!(model.unwrap().stop_tokens(), [1, 2, 3, 65, END]);
}

#[test]
fn the_template_is_found_wherever_it_is_kept() {
    let named = r#"{"chat_template": [{"name": "tool_use", "template": "tools"},
                                      {"name": "default", "template": "listed"}]}"#;
    let render = |files: &[_], chat| load_with(files).unwrap().render(&chat);
    let config = ("tokenizer_config.json", named);
    assert_eq!(render(&[config], question()).unwrap(), "listed");
    assert_eq!(render(&[config], with_tool(question(), json!({}))).unwrap(), "tools");
    assert_eq!(render(&[config, ("chat_template.jinja", "file")], question()).unwrap(), "file");
    let legacy = ("chat_template.json", r#"{"chat_template": "json"}"#);
    assert_eq!(render(&[legacy], question()).unwrap(), "json");
    assert!(render(&[], question()).unwrap_err().message.contains("no chat template"));
}

#[test]
fn a_broken_file_is_named() {
    for file in [
        ("tokenizer.json", "{"),
        ("config.json", "[]"),
        ("tokenizer_config.json", r#"{"chat_template": 5}"#),
        ("chat_template.jinja", "{% if %}"),
    ] {
        let error = load_with(&[file]).err().unwrap();
        assert!(error.path.ends_with(file.0) && error.reason.contains("exo pull"), "{error}");
    }
    assert!(load(&[]).err().unwrap().to_string().contains("tokenizer.json: not found"));
    let error = load(&[("tiktoken.model", "YQ== 0\n???")]).err().unwrap();
    assert!(error.to_string().contains("tiktoken.model: line 2"), "{error}");
}

#[test]
fn an_unusable_prompt_is_refused() {
    let model = model(PLAIN);
    let refuse = |prompt| model.prepare(&prompt, 10).unwrap_err();
    assert!(model.prepare(&Prompt::Text("x".repeat(10)), 10).is_ok());
    let error = refuse(Prompt::Text("x".repeat(11)));
    assert_eq!(error.kind, ErrorKind::ContextLengthExceeded);
    assert!(error.message.contains("11 tokens > 10 maximum"), "{error}");
    let error = refuse(Prompt::Text("界".repeat(10_000_000)));
    assert!(error.message.contains("about 30000000 tokens > 10 maximum"), "{error}");
    assert!(refuse(Prompt::Text(String::new())).message.contains("empty"));
    assert!(refuse(Prompt::Tokens(vec![1, 257])).message.contains("token 257"));
}
