//! Python's literals: those that we read from DeepSeek's script, and those that we write.

use std::sync::LazyLock;

use exo_text::TextModel;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::values::value;
use crate::fixtures::*;

const PASSAGE: &str = "{tool_schemas}｜DSML｜";

/// The prompt for a chat with tools, whose passage comes from this script if it can be read.
fn prompt_with(script: &str) -> String {
    static TOKENIZER: LazyLock<String> = LazyLock::new(|| byte_tokenizer(&[]).to_string());
    let model = load(&[
        ("tokenizer.json", &TOKENIZER),
        ("config.json", r#"{"model_type": "deepseek_v4"}"#),
        ("encoding_dsv4.py", script),
    ]);
    model.unwrap().render(&with_tool(question(), json!({}))).unwrap()
}

fn literal(text: &str, quote: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('\'', "\\'").replace('"', "\\\"");
    let escaped = if quote.len() == 1 { escaped.replace('\n', "\\n") } else { escaped };
    format!("{quote}{escaped}{quote}")
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn a_string_constant_is_read_as_python_would(
        parts in prop::collection::vec(
            ("[an界 \t\n'\"\\\\()=#]{0,8}", select(&["'", "\"", "'''", "\"\"\""][..])), 1..4),
        annotation in select(&["", " ", ": str "][..]),
    ) {
        let literals: Vec<_> = parts.iter().map(|(text, quote)| literal(text, quote)).collect();
        let literals = literals.join("\n  ");
        let script = format!("TOOLS_TEMPLATE_2 = ''\nTOOLS_TEMPLATE{annotation}= ('{PASSAGE}' {literals})");
        let text: String = parts.iter().map(|(text, _)| text.as_str()).collect();
        let expected = format!("｜DSML｜{text}<｜User｜>");
        prop_assert!(prompt_with(&script).contains(&expected), "{script}");
    }

    #[test]
    fn any_script_leaves_the_tools_declared(
        fragments in prop::collection::vec(select(&[
            "\nTOOLS_TEMPLATE = ", "\nREASONING_EFFORT_MAX = ", "TOOLS_TEMPLATE", PASSAGE, "'", "\"",
            "'''", "(", ")", "\\", "\n", "\r", "=", ":", "界",
        ][..]), 0..12),
    ) {
        prop_assert!(prompt_with(&fragments.concat()).contains("\"name\": \"find\""));
    }

    #[test]
    fn what_tojson_writes_parses_to_the_same_value(value in value(), number: f64, text: String) {
        static MODEL: LazyLock<TextModel> = LazyLock::new(|| {
            model("{% set v = messages[0].name | default('0') | from_json %}\
                   [{{ v | tojson }}, {{ v | tojson(indent=2, ensure_ascii=true) }}]")
        });
        let value = json!([value, number, text]);
        let asking = chat(json!([{"role": "user", "content": "", "name": value.to_string()}]));
        let written: Value = serde_json::from_str(&MODEL.render(&asking).unwrap()).unwrap();
        prop_assert_eq!(written, json!([value, value]));
    }
}
