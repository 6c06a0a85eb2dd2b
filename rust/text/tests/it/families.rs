//! What single families of templates need, on small templates that share the trait.

use exo_types::generation::{Chat, ToolChoice};
use serde_json::json;

use crate::constraints::{accepts, request};
use crate::fixtures::*;

const MINISTRAL: &str = "{{ tools | tojson if tools }}{% for m in messages %}\
    {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
    {{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}\
    {% endfor %}{% endif %}{% for c in m.tool_calls %}\
    [TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}\
    {% endfor %}|{% endfor %}";

pub fn asking() -> Chat {
    with_tool(question(), json!({"code": {"type": "string"}}))
}

#[test]
fn mistrals_reasoning_is_read_and_goes_back_into_the_prompt() {
    let model = model(MINISTRAL);
    let outcome = read(&model, &question(), "[THINK]Hm.[/THINK]Yes.");
    assert_eq!((&*outcome.reasoning, &*outcome.text), ("Hm.", "Yes."));
    let history = chat(json!([
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."},
        {"role": "user", "content": "Why?"},
    ]));
    assert_eq!(model.render(&history).unwrap(), "Well?|[THINK]Hm.[/THINK]Yes.|Why?|");
}

#[test]
fn a_required_call_has_the_form_that_mistrals_template_writes() {
    let required = request(&Chat { tool_choice: ToolChoice::Required, ..asking() }, None);
    let model = model(MINISTRAL);
    assert!(accepts(&model, &required, &r#"[TOOL_CALLS]find[ARGS]{"code": "x"}"#.repeat(2)));
    assert!(!accepts(&model, &required, r#"[TOOL_CALLS][{"name": "find", "arguments": {}}]"#));
}

/// A turn with two calls, and their results.
pub fn called(arguments: serde_json::Value) -> Chat {
    let call = |id, given| json!({"id": id, "function": {"name": "find", "arguments": given}});
    let history = chat(json!([
        {"role": "user", "content": "Well?"},
        {"role": "assistant", "tool_calls": [call("1", arguments), call("2", json!({}))]},
        {"role": "tool", "tool_call_id": "1", "content": "One."},
        {"role": "tool", "tool_call_id": "2", "content": "Two."},
    ]));
    with_tool(history, json!({}))
}

#[test]
fn smollm3_offers_tools_in_its_own_words_and_is_shown_its_calls() {
    let offer = "{% for tool in xml_tools or [] %}{{ tool.function.description }}{% endfor %}";
    let prompt = model(&[offer, PLAIN].concat()).render(&called(json!({"code": "x"}))).unwrap();
    let expected = "Finds.[user]Well?<|eot|>[assistant]\
        <tool_call>\n{\"name\": \"find\", \"arguments\": {\"code\": \"x\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"find\", \"arguments\": {}}\n</tool_call><|eot|>\
        [tool]One.<|eot|>[tool]Two.<|eot|>[assistant]";
    assert_eq!(prompt, expected);
}

const TWO_CALLS: &str = r#"<|tool_call|>[{"name": "find", "arguments": {"code": "x"}}, {"name": "find", "arguments": {}}]"#;

/// The prompt shows the calls as `turn`, which is read back, and which a required call may be.
fn assert_calls_as(model: &exo_text::TextModel, turn: &str) -> String {
    let history = called(json!({"code": "x"}));
    let prompt = model.render(&history).unwrap();
    assert!(prompt.contains(&format!("[assistant]{turn}<|eot|>[tool]One.")), "{prompt}");
    let expected = [("find".to_owned(), json!({"code": "x"})), ("find".to_owned(), json!({}))];
    assert_eq!(read(model, &history, turn).calls, expected);
    let required = request(&Chat { tool_choice: ToolChoice::Required, ..asking() }, None);
    assert!(accepts(model, &required, turn));
    prompt
}

#[test]
fn phi_is_offered_tools_in_its_system_message_and_calls_them_in_a_list() {
    let offer = "{{ '<|tool|>' + m.tools + '<|/tool|>' if 'tools' in m }}<|eot|>";
    let model = model(&PLAIN.replace("<|eot|>", offer));
    let prompt = assert_calls_as(&model, &format!("{TWO_CALLS}<|/tool_call|>"));
    let start = r#"[system]You are a helpful assistant with some tools.<|tool|>[{"name": "find", "#;
    assert!(prompt.starts_with(start), "{prompt}");

    let briefed = chat(json!([
        {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Well?"},
    ]));
    let plain = model.render(&briefed).unwrap();
    assert_eq!(plain, "[system]Be brief.<|eot|>[user]Well?<|eot|>[assistant]");
    let prompt = model.render(&with_tool(briefed, json!({}))).unwrap();
    assert!(prompt.starts_with("[system]Be brief.<|tool|>[{"), "{prompt}");
}

#[test]
fn granite_3_calls_tools_in_a_list_that_no_marker_closes() {
    let offer = "Use <|tool_call|> followed by a JSON list.{{ tools | tojson }}";
    assert_calls_as(&model(&[offer, PLAIN].concat()), TWO_CALLS);
}

fn lfm2() -> exo_text::TextModel {
    model(&["<|tool_list_start|>{{ tools | tojson }}", PLAIN].concat())
}

#[test]
fn lfm2_is_shown_its_calls_as_pythons_and_they_are_read_back() {
    let arguments = json!({"code": "a\n\"b\"", "exact": true, "owner": null, "more": [{"x": 1.5}]});
    let (model, history) = (lfm2(), called(arguments.clone()));
    let calls = r#"[find(code="a\n\"b\"", exact=True, owner=None, more=[{"x": 1.5}]), find()]"#;
    let turn = format!("<|tool_call_start|>{calls}<|tool_call_end|>");
    let prompt = model.render(&history).unwrap();
    assert!(prompt.contains(&format!("[assistant]{turn}<|eot|>[tool]One.")), "{prompt}");
    let expected = [("find".to_owned(), arguments), ("find".to_owned(), json!({}))];
    assert_eq!(read(&model, &history, &turn).calls, expected);
}

#[test]
fn pythons_quotes_are_read_with_or_without_their_escapes() {
    let model = lfm2();
    for (calls, arguments) in [
        (
            r"[find(code='it\'s', more={'a': ['b', False]},)]",
            json!({"code": "it's", "more": {"a": ["b", false]}}),
        ),
        ("[find(code='it's', more='')]", json!({"code": "it's", "more": ""})),
        ("[find(code='x = [f('a', 'b')] + c')]", json!({"code": "x = [f('a', 'b')] + c"})),
        (r#"[{"name": "find", "arguments": {"code": "x"}}]"#, json!({"code": "x"})),
    ] {
        let output = format!("<|tool_call_start|>{calls}<|tool_call_end|>So.");
        let outcome = read(&model, &asking(), &output);
        assert_eq!((outcome.calls, &*outcome.text), (vec![("find".to_owned(), arguments)], "So."));
    }
    let positional = "<|tool_call_start|>[find('x')]<|tool_call_end|>";
    assert_eq!(read(&model, &asking(), positional).text, positional);
}
