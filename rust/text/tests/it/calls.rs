use exo_types::generation::Chat;
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::fixtures::*;

/// One call in each format, with NAME, KEY and VALUE to fill in.
pub const FORMATS: [&str; 17] = [
    "<tool_call>\n{\"name\": \"NAME\", \"arguments\": {\"KEY\": \"VALUE\"}}\n</tool_call>",
    "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>NAME\n<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n</tool_call>",
    "<minimax:tool_call>\n<invoke name=\"NAME\">\n<parameter name=\"KEY\">VALUE</parameter>\n\
     </invoke>\n</minimax:tool_call>",
    "<|tool_call>call:NAME{KEY:<|\"|>VALUE<|\"|>}<tool_call|>",
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>\
     {\"KEY\": \"VALUE\"}<|tool_call_end|><|tool_calls_section_end|>",
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{\"KEY\": \"VALUE\"}\
     <｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"NAME\">\n<｜DSML｜parameter name=\"KEY\" \
     string=\"true\">VALUE</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"NAME\">\n<｜DSML｜parameter name=\"KEY\" \
     string=\"true\">VALUE</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    "<TOOLCALL>[{\"name\": \"NAME\", \"arguments\": {\"KEY\": \"VALUE\"}}]</TOOLCALL>",
    "[TOOL_CALLS] [{\"name\": \"NAME\", \"arguments\": {\"KEY\": \"VALUE\"}}]",
    "[TOOL_CALLS]NAME[ARGS]{\"KEY\": \"VALUE\"}",
    "<|python_tag|>{\"name\": \"NAME\", \"parameters\": {\"KEY\": \"VALUE\"}}",
    "<|tool_call_start|>[NAME(KEY=\"VALUE\")]<|tool_call_end|>",
    "<|python_start|>[NAME(KEY=\"VALUE\")]<|python_end|>",
    "]<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name=\"NAME\">]<]minimax[>[<KEY>VALUE\
     ]<]minimax[>[</KEY>]<]minimax[>[</invoke>\n]<]minimax[>[</tool_call>",
    "<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"NAME\">\n<｜DSML｜ parameter name=\"KEY\" \
     string=\"true\">VALUE</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>",
];
const JSON: &str = FORMATS[0];
const XML: &str = FORMATS[1];
const GEMMA: &str = FORMATS[4];
const KIMI: &str = FORMATS[5];
const LLAMA: &str = FORMATS[12];
pub const HARMONY: &str = "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>\
    {\"KEY\": \"VALUE\"}<|call|>";

/// A template that writes its calls in `format`, which is all that tells the parser to use it.
pub fn template(format: &str) -> String {
    let call =
        fill(format, "{{ c.function.name }}", "{{ '' }}key", "{{ c.function.arguments.key }}")
            .replace("{{{", "{{ '{' }}{{");
    format!(
        "{{# <|start_header_id|> <|header_start|> #}}{{{{ tools | tojson }}}}\
         {{% for m in messages %}}{{{{ m.content }}}}\
         {{% for c in m.tool_calls %}}{call}{{% endfor %}}{{% endfor %}}"
    )
}

pub fn fill(format: &str, name: &str, key: &str, value: &str) -> String {
    format.replace("NAME", name).replace("KEY", key).replace("VALUE", value)
}

fn asking() -> Chat {
    with_tool(question(), json!({"code": {"type": "string"}, "count": {"type": "integer"}}))
}

fn found(arguments: Value) -> (String, Value) {
    ("find".into(), arguments)
}

proptest! {
    #![proptest_config(seeded(12))]

    #[test]
    fn every_format_gives_the_same_calls_however_it_is_cut(lengths in lengths()) {
        for format in FORMATS {
            let (first, second) = (fill(format, "find", "code", "007"), fill(format, "find", "count", "7"));
            let output = format!("<think>Hm.</think>Let me 看.\n\n{first}\n{second}\n");
            let expected = Outcome {
                reasoning: "Hm.".into(),
                text: "Let me 看.".into(),
                calls: vec![found(json!({"code": "007"})), found(json!({"count": 7}))],
                stop: None,
            };
            let outcome = read_cut(&template(format), &asking(), &[], output.as_bytes(), &lengths);
            prop_assert_eq!(outcome, expected, "{}", format);
        }
    }

    #[test]
    fn harmony_channels_are_told_apart_however_they_are_cut(lengths in lengths()) {
        let output = "<|channel|>analysis<|message|>Hm.<|end|>\
            <|start|>assistant<|channel|>commentary<|message|>One 刻.<|end|>\
            <|start|>assistant to=functions.find<|channel|>commentary json<|message|>{\"count\": \"7\"}";
        let expected = Outcome {
            reasoning: "Hm.".into(),
            text: "One 刻.".into(),
            calls: vec![found(json!({"count": 7}))],
            stop: None,
        };
        let outcome = read_cut(&template(HARMONY), &asking(), &[], output.as_bytes(), &lengths);
        prop_assert_eq!(outcome, expected);
    }
}

#[test]
fn a_broken_call_is_text_beside_a_sound_one() {
    let broken = "<tool_call>{\"name\": \"find\", \"arguments\": {oops}}</tool_call>";
    let output = format!("{broken}\n{}\nDone.", fill(JSON, "find", "code", "x"));
    let outcome = read(&model(PLAIN), &asking(), &output);
    assert_eq!(outcome.text, format!("{broken}\nDone."));
    assert_eq!(outcome.calls, [found(json!({"code": "x"}))]);
}

#[test]
fn a_broken_harmony_call_and_a_reply_without_headers_are_text() {
    let model = model(&template(HARMONY));
    let output = "<|channel|>commentary to=functions.find<|message|>{\"code\": ";
    assert_eq!(read(&model, &asking(), output).text, "to=functions.find {\"code\": ");
    for output in ["Hello.".to_owned(), "Long. ".repeat(99)] {
        assert_eq!(read(&model, &asking(), &output).text, output);
    }
    assert_eq!(read(&model, &asking(), "<|channel|>anal"), Outcome::default());
}

#[test]
fn markers_inside_an_argument_stay_in_it() {
    let code = "a</tool_call> </parameter> </arg_value> <tool_call>\n b";
    for format in FORMATS {
        let outcome =
            read(&model(&template(format)), &asking(), &fill(format, "find", "code", code));
        assert_eq!(outcome.calls, [found(json!({"code": code}))], "{format}");
    }
}

#[test]
fn common_slips_are_forgiven() {
    for (format, output) in [
        (JSON, "<tool_call>{\"name\": \"find\", \"arguments\": {\"code\": \"x\"}}"),
        (
            JSON,
            "<tool_call>[{\"name\": \"find\", \"arguments\": \"{\\\"code\\\": \\\"x\\\"}\"}]</tool_call>",
        ),
        (
            JSON,
            "<think>Hm.\n<tool_call>{\"name\": \"find\", \"parameters\": {\"code\": \"x\"}}</tool_call>",
        ),
        (XML, "<function=find>\n<parameter=code>x</parameter>\n</function>\n</tool_call>"),
        (LLAMA, " {\"type\": \"function\", \"name\": \"find\", \"parameters\": {\"code\": \"x\"}}"),
    ] {
        let outcome = read(&model(&template(format)), &asking(), output);
        assert_eq!((outcome.calls, outcome.text), (vec![found(json!({"code": "x"}))], "".into()));
    }
}

#[test]
fn what_only_looks_like_a_call_is_none() {
    let call = fill(JSON, "find", "code", "x");
    assert_eq!(read(&model(PLAIN), &question(), &call).text, call);
    let drafted = read(&model(PLAIN), &asking(), &format!("<think>Try\n{call}\n</think>No."));
    let (reasoning, text) = (format!("Try\n{call}"), "No.".into());
    assert_eq!(drafted, Outcome { reasoning, text, ..Outcome::default() });
    let answer = "{\"name\": \"Ada\", \"parameters\": {}}";
    assert_eq!(read(&model(&template(LLAMA)), &asking(), answer).text, answer);
}

#[test]
fn untyped_arguments_follow_the_schema() {
    let model = model(&template(XML));
    for (schema, text, expected) in [
        (json!({"type": "string"}), "007", json!("007")),
        (json!({"type": "string"}), "{\"a\":1}", json!("{\"a\":1}")),
        (json!({"type": "string"}), "\n  null\n", json!("\n  null\n")),
        (json!({"type": "integer"}), "007", json!(7)),
        (json!({"type": "integer"}), "3.0", json!(3)),
        (json!({"type": "integer"}), "3.5", json!("3.5")),
        (json!({"type": "number"}), "1e-3", json!(0.001)),
        (json!({"type": "boolean"}), "True", json!(true)),
        (json!({"type": ["string", "null"]}), "null", json!(null)),
        (json!({"type": ["string", "null"]}), "12", json!("12")),
        (json!({"anyOf": [{"type": "integer"}, {"type": "null"}]}), "None", json!(null)),
        (json!({"enum": ["1", "2"]}), "1", json!("1")),
        (json!({"type": "array", "items": {"type": "string"}}), "[1, \"b\"]", json!(["1", "b"])),
        (
            json!({"type": "object", "properties": {"n": {"type": "integer"}}}),
            "{\"n\": \"4\"}",
            json!({"n": 4}),
        ),
        (json!({"$ref": "#/properties/code"}), "5", json!(5)),
        (json!({}), "007", json!("007")),
    ] {
        let chat = with_tool(question(), json!({"code": schema}));
        let outcome = read(&model, &chat, &fill(XML, "find", "code", text));
        assert_eq!(outcome.calls, [found(json!({"code": expected}))], "{schema}");
    }
}

#[test]
fn gemma_values_nest_to_a_limit() {
    let model = model(&template(GEMMA));
    let output = "<|tool_call>call:find{a:[1,-2.5,{b:true,<|\"|>c d<|\"|>:None}],e:{}}<tool_call|>";
    let arguments = json!({"a": [1, -2.5, {"b": true, "c d": null}], "e": {}});
    assert_eq!(read(&model, &asking(), output).calls, [found(arguments)]);
    let deep = format!("<|tool_call>call:find{{a:{}", "[".repeat(50_000));
    assert_eq!(read(&model, &asking(), &deep).text, deep);
}

#[test]
fn kimi_supplies_the_id() {
    let mut reply = reply(&model(&template(KIMI)), &asking(), &[]);
    for byte in fill(KIMI, "find", "code", "x").bytes() {
        reply.push(byte.into());
    }
    assert_eq!(reply.finish().tool_calls[0].id.as_deref(), Some("functions.find:0"));
}
