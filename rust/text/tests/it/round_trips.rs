//! The calls that a template writes into a prompt are read back with their types and nesting.
//!
//! `tests/test_recordings.py` does the same with the templates that publishers ship.

use exo_types::generation::Chat;
use serde_json::json;

use crate::fixtures::*;

/// For formats that write a string bare, and anything else as JSON.
const BARE: &str = "{% macro bare(v) %}{{ v if v is string else v | tojson }}{% endmacro %}";
/// Gemma's notation, in which keys are bare and strings have a quote token of their own.
const GEMMA: &str = "{% macro gemma(v) %}\
    {% if v is string %}<|\"|>{{ v }}<|\"|>\
    {% elif v is mapping %}{{ '{' }}{% for k, item in v | items %}{{ k }}:{{ gemma(item) }}\
    {{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}\
    {% elif v is sequence %}[{% for item in v %}{{ gemma(item) }}\
    {{ '' if loop.last else ',' }}{% endfor %}]\
    {% else %}{{ v | tojson }}{% endif %}{% endmacro %}";

/// How each format writes the call of a function `f`. `EACH` and `END` enclose an argument `k: v`.
const CALLS: [&str; 16] = [
    "<tool_call>\n{{ {'name': f.name, 'arguments': f.arguments} | tojson }}\n</tool_call>",
    "<tool_call>\n<function={{ f.name }}>\nEACH<parameter={{ k }}>\n{{ bare(v) }}\n</parameter>\n\
     END</function>\n</tool_call>",
    // Some templates of this format spell a boolean as Python does.
    "<tool_call>\n<function={{ f.name }}>\nEACH<parameter={{ k }}>\n\
     {{ 'True' if v is true else bare(v) }}\n</parameter>\nEND</function>\n</tool_call>",
    "<tool_call>\n<function={{ f.name }}>\nEACH<parameter={{ k }}>{{ bare(v) }}</parameter>\n\
     END</function>\n</tool_call>",
    "<tool_call>{{ f.name }}EACH<arg_key>{{ k }}</arg_key><arg_value>{{ bare(v) }}</arg_value>\
     END</tool_call>",
    "<minimax:tool_call>\n<invoke name=\"{{ f.name }}\">\n\
     EACH<parameter name=\"{{ k }}\">{{ bare(v) }}</parameter>\nEND</invoke>\n</minimax:tool_call>",
    "<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.{{ f.name }}:0\
     <|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>\
     <|tool_calls_section_end|>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}\
     <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"{{ f.name }}\">\n\
     EACH<｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">{{ bare(v) }}\
     </｜DSML｜parameter>\nEND</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"{{ f.name }}\">\n\
     EACH<｜DSML｜parameter name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">{{ bare(v) }}\
     </｜DSML｜parameter>\nEND</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "<TOOLCALL>[{{ {'name': f.name, 'arguments': f.arguments} | tojson }}]</TOOLCALL>",
    "[TOOL_CALLS] [{{ {'name': f.name, 'arguments': f.arguments} | tojson }}]",
    "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "<|python_tag|>{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
    "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>\
     {{ f.arguments | tojson }}<|call|>",
];

fn template(call: &str) -> String {
    let call = call
        .replace("EACH", "{% for k, v in f.arguments | items %}")
        .replace("END", "{% endfor %}");
    [
        BARE,
        GEMMA,
        "{# <|start_header_id|> #}{{ tools | tojson }}{% for m in messages %}{{ m.content }}",
        "{% for c in m.tool_calls %}{% set f = c.function %}",
        &call,
        "{% endfor %}{% endfor %}",
    ]
    .concat()
}

#[test]
fn a_template_has_its_own_calls_read_back() {
    let arguments = json!({"code": "007", "count": 7, "flag": true,
                           "more": {"list": ["a\n\"b\"", 1.5]}, "text": "\nline\n"});
    let properties = json!({"code": {"type": "string"}, "count": {"type": "integer"},
                            "flag": {"type": "boolean"}, "more": {"type": "object"},
                            "text": {"type": "string"}});
    let call = json!({"id": "1", "function": {"name": "find", "arguments": arguments}});
    let history = chat(json!([
        {"role": "user", "content": "QUESTION"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "RESULT"},
    ]));
    let history = with_tool(history, properties.clone());
    let asking = Chat { enable_thinking: Some(false), ..with_tool(question(), properties) };
    for call in CALLS {
        let model = model(&template(call));
        let prompt = model.render(&history).unwrap();
        let turn = prompt.split_once("QUESTION").unwrap().1.split_once("RESULT").unwrap().0;
        // A format that went unrecognised would be replaced by the default one, and still be read.
        assert!(turn.starts_with(call.split('{').next().unwrap()), "{turn}");
        let outcome = read(&model, &asking, turn);
        assert_eq!(outcome.calls, [("find".to_owned(), arguments.clone())], "{turn}");
    }
}
