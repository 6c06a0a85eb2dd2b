//! MiniMax M3's reasoning, and its calls, whose arguments are nested elements.

use exo_types::generation::Chat;
use serde_json::{Value, json};

use crate::families::called;
use crate::fixtures::*;

/// `^` stands for the token that comes before every tag.
const TEMPLATE: &str = "{% macro content(v) %}\
    {% if v is mapping %}{% for k, item in v | items %}^<{{ k }}>{{ content(item) }}^</{{ k }}>\
    {% endfor %}{% elif v is string %}{{ v }}\
    {% elif v is sequence %}{% for item in v %}^<item>{{ content(item) }}^</item>{% endfor %}\
    {% else %}{{ v | tojson }}{% endif %}{% endmacro %}\
    {{ tools | tojson if tools }}{% for m in messages %}{{ m.content.split('</mm:think>')[-1] }}\
    {% if m.tool_calls %}^<tool_call>{% for c in m.tool_calls %}\
    ^<invoke name=\"{{ c.function.name }}\">{{ content(c.function.arguments) }}^</invoke>\
    {% endfor %}^</tool_call>{% endif %}|{% endfor %}\
    {{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode or '', '') }}";

fn spelled(text: &str) -> String {
    text.replace('^', "]<]minimax[>[")
}

#[test]
fn nested_arguments_are_read_back_with_their_types() {
    let of = |kind: &str| json!({"type": kind});
    let list = |items: Value| json!({"type": "array", "items": items});
    let object = |properties: Value| json!({"type": "object", "properties": properties});
    let properties = json!({
        "edits": list(object(json!({"line": of("integer"), "text": of("string")}))),
        "order": object(json!({"item": of("string")})),
        "grid": list(list(of("number"))), "more": of("object"), "flag": of("boolean"),
    });
    let arguments = json!({
        "edits": [{"line": 7, "text": "7"}, {"text": "\n<b>a</b></text>\n"}, {"text": ""}],
        "order": {"item": "tea"}, "grid": [[1, 2.5], []], "more": {}, "flag": false,
        "undeclared": {"list": [1, "a"]},
    });
    let model = model(&spelled(TEMPLATE));
    let prompt = model.render(&called(arguments.clone())).unwrap();
    let turn = prompt.split('|').nth(1).unwrap();
    let outcome = read(&model, &with_tool(question(), properties), turn);
    assert_eq!(outcome.calls, [("find".to_owned(), arguments), ("find".to_owned(), json!({}))]);
}

#[test]
fn elements_that_nest_without_end_are_not_a_call() {
    let output = spelled(&format!("^<tool_call>^<invoke name=\"find\">{}", "^<a>".repeat(5000)));
    let outcome = read(&model(&spelled(TEMPLATE)), &with_tool(question(), json!({})), &output);
    assert_eq!(outcome, Outcome { text: output, ..Outcome::default() });
}

#[test]
fn thinking_is_forced_forbidden_or_left_to_the_model() {
    let model = model(&spelled(TEMPLATE));
    for (enable_thinking, prompt, output, reasoning) in [
        (Some(true), "Hi|<mm:think>", "Hm </think>.</mm:think>Yes.", "Hm </think>."),
        (Some(false), "Hi|</mm:think>", "Yes.", ""),
        (None, "Hi|", "<mm:think>Hm.</mm:think>Yes.", "Hm."),
        (None, "Hi|", "</mm:think>Yes.", ""),
    ] {
        let chat = Chat { enable_thinking, ..question() };
        assert_eq!(model.render(&chat).unwrap(), prompt);
        let outcome = read(&model, &chat, output);
        assert_eq!((&*outcome.reasoning, &*outcome.text), (reasoning, "Yes."));
    }
    let mention = chat(json!([{"role": "user", "content": "Is </mm:think> a tag?"}]));
    assert_eq!(model.render(&mention).unwrap(), "Is </mm:think> a tag?|");
}
