//! Reasoning, tool calls, Harmony and stop strings, on replies that are nearly well formed.

use exo_types::generation::ToolChoice;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::grammars::{MODELS, format, offering};
use super::values::{key, malformed_schema, schema, value};
use crate::calls::{FORMATS, HARMONY};
use crate::fixtures::*;

/// In no marker, name or value, so that it shows whether text was lost.
const WITNESS: char = '§';
const FRAGMENTS: &str = "§ § § <think> </think> <|channel>thought <channel|> <|turn>model \
    <|channel|> analysis final <|message|> <|end|> <|start|> assistant to= <|return|> <|\"|> \
    { } [ ] \" \\ : , ; < > \n \u{2003} 界 None 1e999";

fn call(format: usize) -> impl Strategy<Value = String> {
    (select(&["find", "other", ""][..]), key(), value()).prop_map(move |(name, key, value)| {
        let text = FORMATS.get(format).unwrap_or(&HARMONY);
        let text = text.replace("NAME", name).replace("KEY", &key);
        text.replace("\"VALUE\"", &value.to_string()).replace("VALUE", &value.to_string())
    })
}

/// Calls and stray markers, with a few spans deleted or copied elsewhere, even within characters.
fn output(format: usize) -> impl Strategy<Value = Vec<u8>> {
    let fragment = select(FRAGMENTS.split(' ').collect::<Vec<_>>()).prop_map(str::to_owned);
    let parts = prop::collection::vec(prop_oneof![3 => fragment, 2 => call(format)], 1..7);
    let edits = prop::collection::vec((any::<Index>(), 1..24usize, any::<Option<Index>>()), 0..3);
    (parts, edits).prop_map(|(parts, edits)| {
        let mut bytes = parts.concat().into_bytes();
        for (start, length, destination) in edits {
            let start = start.index(bytes.len() + 1);
            let span = start..bytes.len().min(start + length);
            match destination.map(|index| index.index(bytes.len() + 1)) {
                Some(at) => drop(bytes.splice(at..at, bytes[span].to_vec())),
                None => drop(bytes.drain(span)),
            }
        }
        bytes
    })
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_reply_gives_whole_calls_and_loses_no_text(
        (format, output) in format().prop_flat_map(|format| (Just(format), output(format))),
        schema in prop_oneof![schema(), malformed_schema()],
        stops in prop::collection::vec(select(&["</", "\"a", "界", "}}", ">\n<"][..]), 0..2),
        has_ended: bool,
    ) {
        let stops: Vec<_> = stops.into_iter().map(str::to_owned).collect();
        let reply = reply(&MODELS[format], &offering(&schema, ToolChoice::Auto), &stops);
        let tokens = output.iter().map(|&byte| u32::from(byte)).chain(has_ended.then_some(END));
        let outcome = collect(reply, tokens);

        let written = String::from_utf8_lossy(&output);
        let stop = stops.first().filter(|stop| written.contains(*stop));
        prop_assert_eq!(outcome.stop.as_ref(), stop);
        for (name, arguments) in &outcome.calls {
            prop_assert!(!name.is_empty() && arguments.is_object(), "{written}");
        }
        // Harmony's headers are dropped, whatever is in them.
        if outcome.calls.is_empty() && format < FORMATS.len() {
            let before_stop = stop.map_or(&*written, |stop| written.split(stop).next().unwrap());
            let kept = [outcome.text, outcome.reasoning].concat().matches(WITNESS).count();
            prop_assert_eq!(kept, before_stop.matches(WITNESS).count(), "{}", written);
        }
    }
}
