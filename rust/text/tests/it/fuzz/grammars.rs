//! From a schema to a grammar, and through a reply that follows it back to JSON.

use std::sync::LazyLock;

use exo_text::TextModel;
use exo_types::generation::{Chat, ErrorKind, GenerationError, GenerationRequest, ToolChoice};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use super::values::{fits, malformed_schema, schema};
use crate::calls::{FORMATS, HARMONY, template};
use crate::constraints::{ENDS, babble_up_to, grammar_matcher, request};
use crate::fixtures::*;

/// One for each format of calls.
pub static MODELS: LazyLock<Vec<TextModel>> = LazyLock::new(|| {
    let formats = FORMATS.into_iter().chain([HARMONY]);
    let templates = formats.map(|format| template(format) + "{{ tools_ts_str }}");
    templates.map(|template| model_with(&template, &ENDS.map(str::as_bytes))).collect()
});

pub fn format() -> impl Strategy<Value = usize> {
    0..=FORMATS.len()
}

pub fn offering(parameters: &Value, tool_choice: ToolChoice) -> Chat {
    let tool = json!({"type": "function", "function": {"name": "find", "parameters": parameters}});
    Chat { tools: vec![tool], tool_choice, ..question() }
}

/// A whole reply. Unset if it is long, or if the schema is refused as it should be.
fn write(model: &TextModel, request: &GenerationRequest, seed: u64) -> Option<Vec<u32>> {
    let written = grammar_matcher(model, request);
    let written = written.and_then(|mut matcher| babble_up_to(400, &mut matcher, seed));
    written.unwrap_or_else(|GenerationError { kind, message, .. }| {
        assert_eq!(kind, ErrorKind::InvalidRequest, "{message}");
        assert!(!message.contains("crashed") && !message.contains("panic"), "{message}");
        None
    })
}

/// JSON allows numbers that are too large for a float.
fn is_past_our_parser(text: &str) -> bool {
    text.to_lowercase().split('e').skip(1).any(|rest| {
        rest.trim_start_matches('+').bytes().take_while(u8::is_ascii_digit).count() >= 3
    })
}

/// The properties below say nothing about a schema that is refused, or a reply that does not end.
#[test]
fn many_generated_schemas_get_a_whole_reply() {
    let mut runner = TestRunner::deterministic();
    let mut is_answered = |seed: &u64| {
        let schema = schema().new_tree(&mut runner).unwrap().current();
        let format = *seed as usize % MODELS.len();
        let asked = request(&offering(&schema, ToolChoice::Name("find".into())), None);
        write(&MODELS[format], &asked, *seed).is_some()
    };
    let answered = (0..60).filter(&mut is_answered).count();
    assert!(answered >= 40, "{answered}");
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_constrained_reply_fits_its_schema(schema in schema(), seed: u64) {
        let model = &MODELS[0];
        let asked = request(&question(), Some(schema.clone()));
        if let Some(tokens) = write(model, &asked, seed) {
            let text = model.decode(&tokens[..tokens.len() - 1]);
            if !is_past_our_parser(&text) {
                let value: Value = serde_json::from_str(&text).expect(&text);
                prop_assert!(fits(&value, &schema, &schema, 0), "{text} for {schema}");
            }
        }
    }

    #[test]
    fn a_required_call_is_read_back(format in format(), schema in schema(), seed: u64) {
        let (model, chat) = (&MODELS[format], offering(&schema, ToolChoice::Name("find".into())));
        if let Some(tokens) = write(model, &request(&chat, None), seed) {
            let text = model.decode(&tokens);
            if !is_past_our_parser(&text) {
                let outcome = collect(reply(model, &chat, &[]), tokens);
                prop_assert_eq!((outcome.calls.len(), &*outcome.text), (1, ""), "{} for {}", text, schema);
                for key in schema["required"].as_array().unwrap() {
                    let given = outcome.calls[0].1.get(key.as_str().unwrap());
                    prop_assert!(given.is_some(), "{text} for {schema}");
                }
            }
        }
    }

    #[test]
    fn a_malformed_schema_is_refused_or_followed(
        format in format(), schema in malformed_schema(), seed: u64,
    ) {
        let model = &MODELS[format];
        let parameters = json!({"properties": {"a": schema}, "required": ["a"]});
        write(model, &request(&offering(&parameters, ToolChoice::Required), None), seed);
        write(model, &request(&offering(&schema, ToolChoice::Required), None), seed);
        write(model, &request(&question(), Some(schema)), seed);
    }
}
