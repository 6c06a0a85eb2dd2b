use exo_text::Reply;
use exo_types::generation::Prompt;
use proptest::prelude::*;
use serde_json::json;

use crate::fixtures::*;

fn parts(template: &str, output: &str) -> (String, String) {
    let outcome = read(&model(template), &question(), output);
    (outcome.reasoning, outcome.text)
}

fn pair(reasoning: &str, text: &str) -> (String, String) {
    (reasoning.into(), text.into())
}

#[test]
fn reasoning_is_split_from_the_answer() {
    let output = "\n<think>\nOne.\n\nTwo.\n</think>\n\n  Three.\n";
    assert_eq!(parts(PLAIN, output), pair("One.\n\nTwo.", "  Three.\n"));
    assert_eq!(parts(PLAIN, "<think>Cut off</thi"), pair("Cut off</thi", ""));
    assert_eq!(parts(PLAIN, " \n<thin air"), pair("", " \n<thin air"));
    assert_eq!(parts(PLAIN, "Write <think> first."), pair("", "Write <think> first."));
}

#[test]
fn a_prompt_that_ends_with_the_opener_starts_in_reasoning() {
    let template = format!("{PLAIN}{{{{ '<think>\n' }}}}");
    assert_eq!(parts(&template, "Hm.\n</think>\nYes."), pair("Hm.", "Yes."));
    assert_eq!(parts(&template, "<think>Hm.</think>Yes."), pair("Hm.", "Yes."));
    assert_eq!(parts(&template, "</think>Yes."), pair("", "Yes."));
}

#[test]
fn gemma_reasons_in_a_thought_channel() {
    let template = format!("{PLAIN}{{# <|channel> #}}");
    assert_eq!(parts(&template, "<|channel>thought\nHm.\n<channel|>Yes."), pair("Hm.", "Yes."));
    assert_eq!(parts(&template, "<|turn>model\nYes."), pair("", "Yes."));
}

#[test]
fn reasoning_tokens_are_counted_and_text_streams_at_once() {
    let mut reply = reply(&model(PLAIN), &question(), &[]);
    for byte in "<think>abc</think>".bytes() {
        reply.push(byte.into());
    }
    for byte in "A\nb".bytes() {
        assert_eq!(reply.push(byte.into()).text.as_bytes(), [byte]);
    }
    assert_eq!(reply.reasoning_tokens() as usize, ">abc</think>".len());
}

#[test]
fn raw_replies_and_text_prompts_are_not_parsed() {
    let (model, output) = (model(PLAIN), "<think>a</think>b");
    for (prompt, raw) in [(Prompt::Chat(question()), true), (Prompt::Text("x".into()), false)] {
        let reply = Reply::new(&model.prepare(&prompt, 99).unwrap(), &[], raw);
        assert_eq!(collect(reply, output.bytes().map(u32::from)).text, output);
    }
}

#[test]
fn only_whole_characters_are_released() {
    let mut reply = reply(&model(PLAIN), &question(), &[]);
    let tokens = [0xf0, 0x9f, 999_999, 0xa6, 0x80, 0xff, 0xe4, 0xb8];
    let pieces = tokens.map(|token| reply.push(token).text);
    assert_eq!(pieces, ["", "", "", "", "🦀", "\u{fffd}", "", ""]);
    assert_eq!(reply.finish().text, "");
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn any_bytes_decode_as_they_would_whole(
        mut bytes in prop::collection::vec(
            prop::sample::select(&[b'a', 0x80, 0xa6, 0xbf, 0xc3, 0xe4, 0xed, 0xf0, 0xff][..]), 0..40),
        lengths in lengths(),
    ) {
        bytes.push(b'.');
        let outcome = read_cut(PLAIN, &question(), &[], &bytes, &lengths);
        prop_assert_eq!(outcome.text, String::from_utf8_lossy(&bytes));
    }

    #[test]
    fn the_first_stop_string_to_end_cuts_the_reply(
        output in "[ab界 ]{0,40}",
        stops in prop::collection::vec("[ab界 ]{2,6}", 0..4),
        lengths in lengths(),
    ) {
        let first = stops
            .iter()
            .filter_map(|stop| output.find(stop).map(|start| (start + stop.len(), start, stop)))
            .min();
        let outcome = read_cut(PLAIN, &question(), &stops, output.as_bytes(), &lengths);
        prop_assert_eq!(outcome.text, &output[..first.map_or(output.len(), |(_, start, _)| start)]);
        prop_assert_eq!(outcome.stop.as_ref(), first.map(|(_, _, stop)| stop));
    }

    #[test]
    fn any_jumble_of_markers_reads_the_same_however_it_is_cut(
        fragments in prop::collection::vec(prop::sample::select(&[
            "<think>", "</think>", "<tool_call>", "</tool_call>", "<", "\n", " ", "é", "x",
            r#"{"name": "find", "arguments": {}}"#,
        ][..]), 0..14),
        lengths in lengths(),
    ) {
        let (chat, output) = (with_tool(question(), json!({})), fragments.concat());
        let outcome = read_cut(PLAIN, &chat, &[], output.as_bytes(), &lengths);
        let kept = outcome.text.matches('x').count() + outcome.reasoning.matches('x').count();
        prop_assert_eq!(kept, output.matches('x').count());
        prop_assert_eq!(outcome, read(&model(PLAIN), &chat, &output));
    }
}
