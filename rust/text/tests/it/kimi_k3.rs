//! Kimi K3's prompts and replies. Here `«` opens a tag, `‹` closes one, and `»` ends either.

use std::sync::LazyLock;

use exo_text::TextModel;
use exo_types::generation::{Chat, ToolChoice};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::constraints::{accepts, request};
use crate::fixtures::*;

/// Laid out as the publisher's is, with other words.
const SCRIPT: &str = r###"
def declare(tools, dynamic):
    if dynamic:
        body = ("## New Tools\n" f"{compact(tools)}")
    body = (
        "# Tools\n"
        f"[{compact(tools)}]\n"
        "end"
    )
def build(effort):
    system(
        "thinking-effort",
        "Effort "
        f"`{effort}`.",
    )
"###;
const TURN: &str = "«message role=\"assistant\"»";
const REASONED: &str = "Hm.‹think»«response»";

static MODEL: LazyLock<TextModel> = LazyLock::new(|| k3(SCRIPT));

fn k3(script: &str) -> TextModel {
    let mut tokenizer = byte_tokenizer(&[]);
    for (name, id) in ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"].iter().zip(257..) {
        tokenizer["added_tokens"].as_array_mut().unwrap().push(added_token(id, name));
    }
    let config = ("config.json", r#"{"eos_token_id": 256}"#);
    load(&[("tokenizer.json", &tokenizer.to_string()), config, ("encoding_k3.py", script)]).unwrap()
}

fn spelled(text: &str) -> String {
    let tags = text.replace('«', "<|open|>").replace('‹', "<|close|>").replace('»', "<|sep|>");
    tags.replace('¶', "<|end_of_msg|>")
}

fn asking() -> Chat {
    with_tool(question(), json!({"code": {"type": "string"}, "count": {"type": "integer"}}))
}

fn calling(calls: &str) -> String {
    spelled(&format!("{REASONED}‹response»«tools»{calls}‹tools»‹message»"))
}

fn history(arguments: &Value) -> Chat {
    let call = |id, name, given| json!({"id": id, "function": {"name": name, "arguments": given}});
    let calls = [call("a", "find", arguments), call("b", "other", &json!({}))];
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Well?", "name": "A & \"B\""},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": "Two."},
        {"role": "tool", "tool_call_id": "a", "content": "One."},
    ]);
    with_tool(chat(messages), json!({}))
}

#[test]
fn a_history_has_its_settings_first_and_its_results_in_the_order_of_their_calls() {
    let expected = concat!(
        "«message role=\"system\" type=\"tool-declare\"»# Tools\n[",
        r#"[{"function":{"description":"Finds.","name":"find","#,
        r#""parameters":{"properties":{},"type":"object"}},"type":"function"}]"#,
        "]\nend‹message»¶",
        r#"«message role="system" type="thinking-effort"»Effort `max`.‹message»¶"#,
        r#"«message role="system"»Be brief.‹message»¶"#,
        r#"«message role="user" name="A &amp; &quot;B&quot;"»Well?‹message»¶"#,
        r#"«message role="assistant"»«think»Hm.‹think»«response»So.‹response»«tools»"#,
        r#"«call tool="find" index="1"»«argument key="z" type="string"»7‹argument»"#,
        r#"«argument key="a" type="array"»[1, true]‹argument»‹call»"#,
        r#"«call tool="other" index="2"»‹call»‹tools»‹message»¶"#,
        r#"«message role="tool" tool="find" index="1"»One.‹message»¶"#,
        r#"«message role="tool" tool="other" index="2"»Two.‹message»¶"#,
        r#"«message role="assistant"»«think»"#,
    );
    let prompt = MODEL.render(&history(&json!({"z": "7", "a": [1, true]}))).unwrap();
    assert_eq!(prompt, spelled(expected));
    assert_eq!(MODEL.stop_tokens(), [END, 257]);
}

#[test]
fn without_thinking_no_turn_has_reasoning() {
    let chat = Chat { enable_thinking: Some(false), ..history(&json!({})) };
    let prompt = MODEL.render(&chat).unwrap();
    assert!(!prompt.contains("think") && prompt.ends_with(&spelled(&format!("{TURN}«response»"))));
    let outcome = read(&MODEL, &chat, &spelled("Yes.‹response»‹message»"));
    assert_eq!(outcome, Outcome { text: "Yes.".into(), ..Outcome::default() });
}

#[test]
fn an_effort_becomes_the_nearest_that_the_model_knows() {
    for (asked, given) in [("minimal", "low"), ("medium", "high"), ("xhigh", "max")] {
        let chat = Chat { reasoning_effort: Some(asked.into()), ..question() };
        assert!(MODEL.render(&chat).unwrap().contains(&format!("Effort `{given}`.")));
    }
    let own = |effort: &str| {
        let template_kwargs = [("thinking_effort".into(), effort.into())].into_iter().collect();
        MODEL.render(&Chat { template_kwargs, ..question() })
    };
    assert!(own("low").unwrap().contains("Effort `low`."));
    assert!(own("medium").unwrap_err().message.contains("must be one of low, high, max"));
}

#[test]
fn a_damaged_script_leaves_a_prompt_in_our_own_words() {
    let prompt = k3(&SCRIPT[..SCRIPT.find("{effort").unwrap()]).render(&asking()).unwrap();
    assert!(
        prompt.contains("You can call these tools") && prompt.contains("`thinking_effort=max`")
    );
}

#[test]
fn a_result_without_a_call_and_an_unfinished_answer_get_their_turn() {
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "tool", "content": "Late."},
        {"role": "assistant", "content": "It is", "reasoning_content": "Hm."},
    ]);
    let prompt = MODEL.render(&chat(messages)).unwrap();
    assert!(prompt.contains("Late.") && !prompt.contains("role=\"tool\""));
    assert!(prompt.ends_with(&spelled(&format!("{TURN}«think»{REASONED}It is"))));
}

#[test]
fn an_answer_in_a_context_is_closed_once() {
    for ending in ["", "‹response»‹message»¶"] {
        let context = MODEL.encode(&spelled(&format!("Yes.{ending}")), false).unwrap();
        let prompt = MODEL.render(&Chat { context, ..question() }).unwrap();
        let expected = spelled("Yes.‹response»‹message»¶«message role=\"user\"»Hi");
        assert!(prompt.starts_with(&expected), "{prompt}");
    }
}

#[test]
fn no_tag_of_a_reply_becomes_text_wherever_it_is_cut_off() {
    let tokens =
        MODEL.encode(&spelled(&format!("{REASONED}1 < 2‹response»‹message»")), false).unwrap();
    for end in 0..=tokens.len() {
        let outcome = collect(reply(&MODEL, &question(), &[]), tokens[..end].iter().copied());
        assert!(
            "Hm.".starts_with(&outcome.reasoning) && "1 < 2".starts_with(&outcome.text),
            "{outcome:?}"
        );
        if end == tokens.len() {
            assert_eq!((&*outcome.reasoning, &*outcome.text), ("Hm.", "1 < 2"));
        }
    }
}

#[test]
fn arguments_may_be_one_object_and_calls_may_follow_the_reasoning_at_once() {
    let call = r#"«call tool="find" index="1"»«json type="object"»{"count": 7}‹json»‹call»"#;
    for output in [calling(call), spelled(&format!("Hm.‹think»«tools»{call}‹tools»"))] {
        let calls = vec![("find".into(), json!({"count": 7}))];
        let expected = Outcome { reasoning: "Hm.".into(), calls, ..Outcome::default() };
        assert_eq!(read(&MODEL, &asking(), &output), expected);
    }
}

#[test]
fn a_grammar_admits_the_models_own_tags() {
    let call = |count: &str| {
        format!(
            "«call tool=\"find\" index=\"1\"»«argument key=\"code\" type=\"string\"»a\"b‹argument»\
             «argument key=\"count\" type=\"number\"»{count}‹argument»‹call»"
        )
    };
    let required = request(&Chat { tool_choice: ToolChoice::Required, ..asking() }, None);
    assert!(accepts(&MODEL, &required, &calling(&call("7").repeat(2))));
    assert!(!accepts(&MODEL, &required, &calling(&call("x"))));
    assert!(!accepts(&MODEL, &required, &spelled(&format!("{REASONED}No.‹response»‹message»"))));

    for (thinking, lead) in [(true, REASONED), (false, "")] {
        let chat = Chat { enable_thinking: Some(thinking), ..asking() };
        let number = request(&chat, Some(json!({"type": "integer", "multipleOf": 3})));
        let answer = |text: &str| accepts(&MODEL, &number, &spelled(&format!("{lead}{text}")));
        assert!(answer("12‹response»‹message»") && answer("12"));
        assert!(answer(&format!("‹response»«tools»{}‹tools»‹message»", call("7"))));
        assert!(!answer("13‹response»‹message»") && !answer("x"));
    }
}

fn argument() -> impl Strategy<Value = Value> {
    let text = "[a7 \n\"&<|>界{]{0,8}";
    prop_oneof![
        text.prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        any::<Option<bool>>().prop_map(Value::from),
        text.prop_map(|text| json!({"list": [text, 1.5]})),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn the_calls_in_a_prompt_are_read_back(
        entries in prop::collection::vec(("(key=|&quot;|[a \"&=]){1,4}", argument()), 0..4),
    ) {
        let arguments = Value::Object(entries.into_iter().collect());
        let history = history(&arguments);
        let prompt = MODEL.render(&history).unwrap();
        let turn = prompt.split_once("<|open|>think<|sep|>").unwrap().1;
        let outcome = read(&MODEL, &history, turn.split_once("<|end_of_msg|>").unwrap().0);
        let calls = vec![("find".into(), arguments), ("other".into(), json!({}))];
        prop_assert_eq!(outcome, Outcome { text: "So.".into(), reasoning: "Hm.".into(), calls, stop: None });
    }

    #[test]
    fn a_jumbled_reply_gives_whole_calls_and_loses_no_text(
        parts in prop::collection::vec(prop::sample::select(&[
            "§", "‹think»", "«response»", "‹response»", "«tools»", "‹tools»", "‹call»", "‹json»",
            "«call tool=\"find\"»", "«call»", "«argument key=\"code\"»", "«argument type=\"",
            "‹argument»", "«json»", "{", "»", "<|",
        ][..]), 0..12),
    ) {
        let output = spelled(&parts.concat());
        let outcome = read(&MODEL, &asking(), &output);
        prop_assert!(outcome.calls.iter().all(|(name, given)| name == "find" && given.is_object()));
        if outcome.calls.is_empty() {
            let kept = [outcome.text, outcome.reasoning].concat();
            prop_assert_eq!(kept.matches('§').count(), output.matches('§').count());
        }
    }
}
