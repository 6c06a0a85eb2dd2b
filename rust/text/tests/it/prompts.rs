use exo_text::TextModel;
use exo_types::generation::{Chat, ErrorKind};
use serde_json::{Value, json};

use crate::fixtures::*;

fn render(template: &str, messages: Value) -> String {
    model(template).render(&chat(messages)).unwrap()
}

fn two_calls() -> Value {
    let call = |id, code| json!({"id": id, "function": {"name": "find", "arguments": format!("{{\"code\":{code}}}")}});
    json!([
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": null, "reasoning_content": "R", "tool_calls": [call("a", "1"), call("b", "\"x\"")]},
        {"role": "tool", "tool_call_id": "b", "content": {"rows": 2}},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "one"}]},
    ])
}

#[test]
fn parts_and_leading_system_messages_are_joined_in_order() {
    let messages = json!([
        {"role": "system", "content": "A"},
        {"role": "developer", "content": [{"type": "text", "text": "B"}, {"type": "text", "text": "C"}]},
        {"role": "user", "content": {"type": "text", "text": "D"}},
        {"role": "developer", "content": "E"},
    ]);
    assert_eq!(
        render(PLAIN, messages),
        "[system]A\nB\nC<|eot|>[user]D<|eot|>[system]E<|eot|>[assistant]"
    );
}

#[test]
fn roles_that_a_template_refuses_become_user_text_in_place() {
    let strict = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}\
        {{ raise_exception('Roles must alternate.') }}{% endif %}[{{ m.content }}]{% endfor %}";
    let roles = ["system", "user", "assistant", "system", "user"];
    let messages = roles.map(|role| json!({"role": role, "content": &role[..1]}));
    assert_eq!(render(strict, json!(messages)), "[s\n\nu][a][s\n\nu]");

    assert_eq!(render(strict, json!(messages[2..])), "[][a][s\n\nu]");
}

#[test]
fn a_template_without_tools_gets_them_as_json() {
    let prompt = model(PLAIN).render(&with_tool(chat(two_calls()), json!({}))).unwrap();
    let (system, rest) = prompt.split_once("<|eot|>").unwrap();
    assert!(system.contains(r#""parameters": {"type": "object", "properties": {}}"#), "{system}");
    assert_eq!(
        rest,
        "[user]Q<|eot|>[assistant]\
         <tool_call>\n{\"name\": \"find\", \"arguments\": {\"code\": 1}}\n</tool_call>\n\
         <tool_call>\n{\"name\": \"find\", \"arguments\": {\"code\": \"x\"}}\n</tool_call><|eot|>\
         [user]<tool_response>\none\n</tool_response>\n\
         <tool_response>\n{\"rows\": 2}\n</tool_response><|eot|>[assistant]"
    );
}

#[test]
fn a_template_that_takes_one_call_as_text_gets_each_with_its_result() {
    let template = "{% for m in messages %}{{ m.content }}{% if m.tool_calls %}\
        {% set f = m.tool_calls[0].function %}\
        {{ '<tool_call>{\"name\": \"' + f.name + '\", \"arguments\": ' + f.arguments + '}</tool_call>' }}\
        {% endif %}{% endfor %}";
    assert_eq!(
        render(template, two_calls()),
        "Q<tool_call>{\"name\": \"find\", \"arguments\": {\"code\": 1}}</tool_call>one\
         <tool_call>{\"name\": \"find\", \"arguments\": {\"code\": \"x\"}}</tool_call>{\"rows\": 2}"
    );
}

#[test]
fn kimi_sees_ids_in_its_own_style() {
    let template = "{% for m in messages %}{% for c in m.tool_calls %}<|tool_calls_section_begin|>\
        <|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}\
        <|tool_call_end|><|tool_calls_section_end|>{% endfor %}({{ m.tool_call_id }}){{ m.content }}\
        {% endfor %}";
    let prompt = render(template, two_calls());
    assert!(prompt.contains("functions.find:1<|tool_call_argument_begin|>{\"code\": \"x\"}"));
    assert!(prompt.ends_with("(functions.find:1){\"rows\": 2}(functions.find:0)one"), "{prompt}");
}

#[test]
fn thinking_is_turned_off_by_command_where_a_template_has_no_variable() {
    let template = "{% for m in messages %}{{ m.content.replace('/no_think', '') }}{% endfor %}\
        <think>{{ '</think>' if '/no_think' in messages[0].content }}";
    let chat = Chat { enable_thinking: Some(false), ..question() };
    assert_eq!(model(template).render(&chat).unwrap(), "Hi<think></think>");
    assert_eq!(model(template).render(&question()).unwrap(), "Hi<think>");
}

#[test]
fn a_final_assistant_message_is_continued() {
    let thinks = format!("{PLAIN}{{{{ '<think>\n' }}}}");
    for (template, said, ending, (reasoning, text)) in [
        (PLAIN, json!({"content": "It is "}), "It is ", ("", "\nx")),
        (PLAIN, json!({"content": "<think>So"}), "<think>So", ("\nx", "")),
        (&thinks, json!({"content": "{"}), "<think>\n\n</think>\n\n{", ("", "\nx")),
        (&thinks, json!({"reasoning_content": "So"}), "<think>\nSo", ("\nx", "")),
        (&thinks, json!({"content": ""}), "<think>\n", ("x", "")),
    ] {
        let (model, mut chat) = (model(template), question());
        chat.messages.push(said);
        chat.messages[1]["role"] = "assistant".into();
        assert_eq!(model.render(&chat).unwrap(), format!("[user]Hi<|eot|>[assistant]{ending}"));
        let outcome = read(&model, &chat, "\nx");
        assert_eq!((&*outcome.reasoning, &*outcome.text), (reasoning, text), "{ending}");
    }
}

#[test]
fn a_malformed_message_is_refused_by_its_path() {
    let model = model(PLAIN);
    for (message, expected) in [
        (json!("Hi"), "messages[1] must be an object"),
        (json!({"role": "robot"}), "messages[1].role must be"),
        (json!({"role": "user", "content": 5}), "messages[1].content must be"),
        (
            json!({"role": "user", "content": ["a", {"type": "image_url"}]}),
            "messages[1].content[1] holds an image",
        ),
        (json!({"role": "user", "images": ["AAAA"]}), "messages[1].images holds an image"),
        (
            json!({"role": "user", "content": [{"type": "text"}]}),
            "messages[1].content[0].text is missing",
        ),
        (json!({"role": "user", "content": [{"type": "file"}]}), "unsupported type \"file\""),
        (json!({"role": "assistant", "tool_calls": [7]}), "messages[1].tool_calls[0] must be"),
        (json!({"role": "user", "tool_calls": [{"name": "f"}]}), "only an assistant message"),
    ] {
        let error = model.render(&chat(json!([{"role": "user"}, message]))).unwrap_err();
        assert_eq!(error.kind, ErrorKind::InvalidRequest);
        assert!(error.message.contains(expected), "{error}");
    }
    for tool in [json!(1), json!({"type": "web_search"}), json!({"name": "f", "parameters": []})] {
        let error = model.render(&Chat { tools: vec![tool], ..question() }).unwrap_err();
        assert!(error.message.starts_with("tools[0]"), "{error}");
    }
}

#[test]
fn templates_compute_as_python_does() {
    for (template, expected) in [
        (
            "{{ {'b': [1.0, 1e-7, none], 'a': '<é>'} | tojson }}",
            r#"{"b": [1.0, 1e-07, null], "a": "<é>"}"#,
        ),
        (
            "{{ {'b': {}, 'a': [1]} | tojson(indent=1, sort_keys=true) }}",
            "{\n \"a\": [\n  1\n ],\n \"b\": {}\n}",
        ),
        (
            "{{ {'🦀': [1, 2]} | tojson(ensure_ascii=true, separators=(',', ':')) }}",
            r#"{"\ud83e\udd80":[1,2]}"#,
        ),
        ("{{ 1e16 }} {{ 0.00001 | string }} {{ [true, 'a'] }}", "1e+16 1e-05 [True, 'a']"),
        ("{{ none is iterable }} {{ 'a' is sequence }} {{ tools }}", "False True None"),
        ("{{ 'a.b.c'.rsplit('.', 1)[0].removeprefix('a') }}{{ ' x\x1f' | trim }}", ".bx"),
        ("a\r\n  {%- generation %}\nb{% endgeneration -%}\n c\n", "abc"),
        (
            "{% set n = namespace(q=[]) %}{% set _ = n.q.append(4) %}{{ n.q.pop(0) }}{{ n.q }}",
            "4[]",
        ),
        ("{{ strftime_now('%d %b %Y') | length }}", "11"),
    ] {
        assert_eq!(model(template).render(&question()).unwrap(), expected);
    }
}

#[test]
fn a_template_that_never_ends_is_stopped() {
    let template = "{% if messages[0].content == 'Hi' %}{% for a in range(9999) %}\
        {% for b in range(9999) %}{% set c = 'x' * 99999 * b %}{% endfor %}{% endfor %}{% endif %}";
    assert_eq!(model(template).render(&question()).unwrap_err().kind, ErrorKind::InvalidRequest);
}

fn deepseek(model_type: &str) -> TextModel {
    let config = json!({"model_type": model_type}).to_string();
    load(&[("tokenizer.json", &byte_tokenizer(&[]).to_string()), ("config.json", &config)]).unwrap()
}

#[test]
fn deepseek_needs_no_template() {
    let calls = "<｜DSML｜invoke name=\"find\">\n\
        <｜DSML｜parameter name=\"code\" string=\"false\">1</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
        <｜DSML｜invoke name=\"find\">\n\
        <｜DSML｜parameter name=\"code\" string=\"true\">x</｜DSML｜parameter>\n</｜DSML｜invoke>\n";
    let start = "<｜begin▁of▁sentence｜><｜User｜>Q<｜Assistant｜>";
    assert_eq!(
        deepseek("deepseek_v32").render(&chat(two_calls())).unwrap(),
        format!(
            "{start}<think>R</think>\n\n<｜DSML｜function_calls>\n{calls}</｜DSML｜function_calls>\
             <｜end▁of▁sentence｜>\n\n<function_results>\n<result>one</result>\n\
             <result>{{\"rows\": 2}}</result>\n</function_results>\n\n<think>"
        )
    );
    let without_thinking = Chat { enable_thinking: Some(false), ..chat(two_calls()) };
    assert_eq!(
        deepseek("deepseek_v4").render(&without_thinking).unwrap(),
        format!(
            "{start}</think>\n\n<｜DSML｜tool_calls>\n{calls}</｜DSML｜tool_calls><｜end▁of▁sentence｜>\
             <｜User｜><tool_result>one</tool_result>\n\n<tool_result>{{\"rows\": 2}}</tool_result>\
             <｜Assistant｜></think>"
        )
    );
}

#[test]
fn deepseeks_passages_come_from_its_own_files() {
    let mut tokenizer = byte_tokenizer(&[]);
    tokenizer["added_tokens"].as_array_mut().unwrap().push(added_token(257, "｜DSML｜"));
    let (tokenizer, config) = (tokenizer.to_string(), r#"{"model_type": "deepseek_v4"}"#);
    let preamble = |file: (&str, &str), effort: &str| {
        let model = load(&[("tokenizer.json", &tokenizer), ("config.json", config), file]).unwrap();
        let mut chat = Chat { reasoning_effort: Some(effort.into()), ..question() };
        chat.tools = vec![json!({"name": "f"})];
        let prompt = model.render(&chat).unwrap().replace("<｜begin▁of▁sentence｜>", "");
        prompt.split_once("<｜User｜>").unwrap().0.to_owned()
    };
    let tools = "\n\nUse \"｜DSML｜\":\n{\"name\": \"f\"}\n";
    let template = "{{ 'Hard.' if reasoning_effort == 'max' }}{{ messages[0].content }}\
        {% for t in tools or [] %}Use \"｜DSML｜\":\n{{ t.function | tojson }}\n{% endfor %}<｜User｜>";
    let constant = "TOOLS_TEMPLATE = \"\"\"Use \"{dsml_token}\":\n{tool_schemas}\n\"\"\"\n'Doc.'\n";
    let first = format!("{constant}REASONING_EFFORT_MAX = (\n  'Ha'\n  \"rd.\"\n)");
    let later = format!("{constant}REASONING_EFFORT_PROMPTS: dict = {{\"max\": ('Hard.'),}}");
    let script = "encoding/encoding_dsv4.py";
    for file in [("chat_template.jinja", template), (script, &first), (script, &later)] {
        assert_eq!(preamble(file, "high"), tools);
        assert_eq!(preamble(file, "xhigh"), format!("Hard.{tools}"));
    }
    for (cut, _) in constant.char_indices().take_while(|(cut, _)| *cut < constant.len() - 8) {
        let ours = preamble((script, &constant[..cut]), "low");
        assert!(ours.contains("{\"name\": \"f\"}") && ours.contains("<｜DSML｜tool_calls>"));
        assert_eq!(preamble((script, &constant[..cut]), "high"), ours);
    }
}

#[test]
fn deepseek_v41_has_a_system_token_a_numbered_effort_and_spaced_tags() {
    let model = deepseek("deepseek_v41");
    let render = |chat: &Chat| model.render(chat).unwrap().replace("<｜begin▁of▁sentence｜>", "");
    let opening = |number| {
        format!(
            "<｜System｜>Reasoning Effort: {number} (range 1-100, the higher the value, the more \
             thorough the reasoning)\n\n"
        )
    };
    let history = chat(json!([
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "A", "reasoning_content": "R"},
        {"role": "system", "content": "T"},
    ]));
    let turns =
        "S<｜User｜>Q<｜Assistant｜></think>A<｜end▁of▁sentence｜><｜System｜>T<｜Assistant｜>";
    for (effort, number) in [(None, 75), (Some("low"), 50), (Some("high"), 75), (Some("max"), 100)]
    {
        let asked = Chat { reasoning_effort: effort.map(Into::into), ..history.clone() };
        assert_eq!(render(&asked), format!("{}{turns}<think>", opening(number)));
    }
    let without_thinking = |chat| Chat { enable_thinking: Some(false), ..chat };
    assert_eq!(render(&without_thinking(history)), format!("<｜System｜>{turns}</think>"));
    assert_eq!(
        render(&without_thinking(chat(two_calls()))),
        "<｜User｜>Q<｜Assistant｜></think>\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name=\"find\">\n\
         <｜DSML｜ parameter name=\"code\" string=\"false\">1</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n\
         <｜DSML｜ invoke name=\"find\">\n\
         <｜DSML｜ parameter name=\"code\" string=\"true\">x</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n\
         </｜DSML｜ calls><｜end▁of▁sentence｜><｜User｜><tool_result>one</tool_result>\n\n\
         <tool_result>{\"rows\": 2}</tool_result><｜Assistant｜></think>"
    );
}

#[test]
fn deepseek_v41s_passage_takes_the_names_of_its_tags_from_its_script() {
    let script = "tool_calls_block_name: str = ' calls'\ntool_call_tag_name: str = ' invoke'\n\
        TOOLS_TEMPLATE = '{dsml_token}{tc_block_name},{tool_call_tag_name}: {tool_schemas}'\n";
    let model = load(&[
        ("tokenizer.json", &byte_tokenizer(&[]).to_string()),
        ("config.json", r#"{"model_type": "deepseek_v41"}"#),
        ("encoding/encoding.py", script),
    ]);
    let tools = vec![json!({"name": "f"})];
    let prompt = model.unwrap().render(&Chat { tools, enable_thinking: Some(false), ..question() });
    let preamble = "<｜System｜>\n\n｜DSML｜ calls, invoke: {\"name\": \"f\"}<｜User｜>";
    assert!(prompt.unwrap().contains(preamble));
}

#[test]
fn deepseek_keeps_earlier_reasoning_only_with_tools() {
    let history = chat(json!([
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "A", "reasoning_content": "R"},
        {"role": "user", "content": "Q"},
    ]));
    for model in ["deepseek_v32", "deepseek_v4", "deepseek_v41"].map(deepseek) {
        assert!(model.render(&history).unwrap().contains("<｜Assistant｜></think>A"));
        let prompt = model.render(&with_tool(history.clone(), json!({}))).unwrap();
        assert!(prompt.contains("<｜Assistant｜><think>R</think>A"));
    }
}

#[test]
fn kimi_tools_are_declared_in_typescript_or_else_in_json() {
    let model = model(
        "{{ tools_ts_str or tools | tojson }}{% for m in messages %}{{ m.content }}\
         {% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}\
         {% endfor %}",
    );
    let mut chat = with_tool(
        question(),
        json!({
            "z": {"type": "integer", "minimum": 1, "description": "Two\nlines."},
            "all": {"type": "boolean", "default": false},
            "tags": {"type": "array", "items": {"enum": ["a", null], "description": "A tag."}},
            "at": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": ["string", "null"]}]},
        }),
    );
    let parameters = &mut chat.tools[0]["function"]["parameters"];
    parameters["required"] = json!(["z"]);
    parameters["$defs"] = json!({"Place": {"type": "object", "additionalProperties": false}});
    let expected = r#"# Tools

## functions
namespace functions {
interface Place {
  [k: string]: never
}
// Finds.
type find = (_: {
  // Two
  // lines.
  // minimum: 1
  z: number,
  // Default: False
  all?: boolean,
  at?: Place | string | null,
  tags?: Array<
    // A tag.
    "a" | None
  >
}) => any;
}
Hi"#;
    assert_eq!(model.render(&chat).unwrap(), expected);
    let untyped = with_tool(question(), json!({"x": {"not": {}}}));
    assert!(model.render(&untyped).unwrap().starts_with("[{\"function\": {\"description\""));
}

#[test]
fn a_template_that_reads_only_lists_of_parts_is_given_them() {
    let template = "{% for m in messages %}[{{ m.role }}]\
        {% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}";
    assert_eq!(render(template, json!([{"role": "user", "content": "Hi"}])), "[user]Hi");
}
