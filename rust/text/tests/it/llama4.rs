//! Llama 4's calls, which need no marker and come in two notations.

use exo_types::generation::{Chat, ToolChoice};
use serde_json::json;

use crate::constraints::{accepts, request};
use crate::families::{asking, called};
use crate::fixtures::*;

const LIST: &str = "[{% for c in m.tool_calls %}{{ c.function.name }}(\
    {% for k, v in c.function.arguments | items %}{{ k }}=\"{{ v }}\"{% endfor %})\
    {{ '' if loop.last else ', ' }}{% endfor %}]";
const OBJECTS: &str = "<|python_start|><|python_end|>{% for c in m.tool_calls %}\
    {{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}";

fn llama4(calls: &str) -> exo_text::TextModel {
    let turn = "{{ tools | tojson }}{% for m in messages %}<|header_start|>{{ m.content }}";
    model(&[turn, "{% if m.tool_calls %}", calls, "{% endif %}{% endfor %}"].concat())
}

#[test]
fn either_notation_is_read_under_either_template() {
    let list = r#"[find(code="x"), find()]"#;
    let objects = r#"{"name": "find", "parameters": {"code": "x"}}{"name": "find"}"#;
    let expected = [json!({"code": "x"}), json!({})].map(|it| ("find".to_owned(), it));
    for model in [llama4(LIST), llama4(OBJECTS)] {
        for calls in [list, objects] {
            let (start, end) = ("<|python_start|>", "<|python_end|>");
            for output in [["", calls, ""], [start, calls, end], [start, end, calls]] {
                let outcome = read(&model, &asking(), &output.concat());
                assert_eq!((&outcome.calls[..], &*outcome.text), (&expected[..], ""), "{output:?}");
            }
        }
        for text in ["[1] A source (see above).", "[print(end='')]", "[]", "So [find()] is one."] {
            assert_eq!(
                read(&model, &asking(), text),
                Outcome { text: text.into(), ..Outcome::default() }
            );
        }
    }
}

#[test]
fn a_required_call_has_the_notation_of_the_template() {
    let required = request(&Chat { tool_choice: ToolChoice::Required, ..asking() }, None);
    let calls = [r#"[find(code="x")]"#, r#"{"name": "find", "parameters": {"code": "x"}}"#];
    assert_eq!(calls.map(|call| accepts(&llama4(LIST), &required, call)), [true, false]);
    assert_eq!(calls.map(|call| accepts(&llama4(OBJECTS), &required, call)), [false, true]);
}

#[test]
fn a_template_that_writes_no_calls_is_given_them_as_a_list() {
    let prompt = llama4("").render(&called(json!({"code": "x"}))).unwrap();
    assert!(prompt.contains(r#"<|header_start|>[find(code="x"), find()]<|header_start|>One."#));
}
