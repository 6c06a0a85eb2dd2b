//! Whatever a matcher lets through is read back as what was asked for.

use std::time::Duration;

use exo_text::{GrammarMatcher, TextModel};
use exo_types::generation::{Chat, GenerationError, GenerationRequest, Prompt, ToolChoice};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::calls::{FORMATS, HARMONY, template};
use crate::fixtures::*;

pub fn request(chat: &Chat, json_schema: Option<Value>) -> GenerationRequest {
    GenerationRequest { json_schema, ..GenerationRequest::new("any", Prompt::Chat(chat.clone())) }
}

pub fn grammar_matcher(
    model: &TextModel,
    request: &GenerationRequest,
) -> Result<GrammarMatcher, GenerationError> {
    let prepared = model.prepare(&request.prompt, 1 << 24)?;
    Ok(model.grammar_matcher(request, &prepared)?.expect("the request is constrained"))
}

pub fn allowed(matcher: &mut GrammarMatcher) -> Vec<u32> {
    let words = matcher.allowed().unwrap();
    (0..words.len() as u32 * 32)
        .filter(|id| words[*id as usize / 32] >> (id % 32) & 1 == 1)
        .collect()
}

pub fn accepts(model: &TextModel, request: &GenerationRequest, text: &str) -> bool {
    let mut matcher = grammar_matcher(model, request).unwrap();
    let mut tokens = text.bytes().map(u32::from).chain([END]);
    tokens.all(|token| {
        matcher.allowed().is_ok()
            && allowed(&mut matcher).contains(&token)
            && matcher.push(token).is_ok()
    })
}

/// The markers that end free text, as tokens that a random writer can hit.
pub const ENDS: [&str; 7] = [
    "</parameter>",
    "</arg_value>",
    "</｜DSML｜parameter>",
    "</｜DSML｜ parameter>",
    "<|\"|>",
    "<|end|><|start|>assistant",
    "]<]minimax[>[</text>",
];

fn babble(matcher: &mut GrammarMatcher, seed: u64) -> Vec<u32> {
    babble_up_to(5000, matcher, seed).unwrap().expect("the reply does not end")
}

/// A model that takes any allowed token, but leans towards those that close something. Unset if it
/// has not ended after `limit` tokens.
pub fn babble_up_to(
    limit: usize,
    matcher: &mut GrammarMatcher,
    mut state: u64,
) -> Result<Option<Vec<u32>>, GenerationError> {
    let mut tokens = Vec::new();
    while tokens.last() != Some(&END) {
        if tokens.len() == limit {
            return Ok(None);
        }
        matcher.allowed()?;
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let (mut choices, draw) = (allowed(matcher), (state >> 33) as usize);
        let closes = |id: &u32| *id >= END || b"\"]},".contains(&(*id as u8));
        if draw % 3 == 0 && choices.iter().any(closes) {
            choices.retain(closes);
        }
        tokens.push(choices[draw / 3 % choices.len()]);
        matcher.push(tokens[tokens.len() - 1]).unwrap();
    }
    Ok(Some(tokens))
}

fn with_tools(tool_choice: ToolChoice) -> Chat {
    let place = json!({"type": "object", "properties": {"a: \"b\"": {"enum": ["x, y}", 1]}},
                       "required": ["a: \"b\""], "additionalProperties": false});
    let find = json!({
        "properties": {
            "text": {"type": "string"},
            "unit": {"type": "string", "enum": ["C", "Cd"]},
            "count": {"type": "integer", "minimum": 1, "maximum": 20},
            "place": {"$ref": "#/$defs/place"},
        },
        "required": ["unit", "place"],
        "$defs": {"place": place},
    });
    let tools = vec![
        json!({"type": "function", "function": {"name": "find", "parameters": find}}),
        json!({"type": "function", "function": {"name": "find_all"}}),
    ];
    Chat { tools, tool_choice, ..question() }
}

fn assert_fits((name, arguments): &(String, Value)) {
    if name == "find_all" {
        return assert_eq!(*arguments, json!({}));
    }
    assert_eq!(name, "find");
    assert!(["C", "Cd"].contains(&arguments["unit"].as_str().unwrap()));
    assert!([json!("x, y}"), json!(1)].contains(&arguments["place"]["a: \"b\""]), "{arguments}");
    assert!(arguments.get("count").is_none_or(|it| (1..=20).contains(&it.as_i64().unwrap())));
    assert!(arguments.get("text").is_none_or(Value::is_string));
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn every_constrained_reply_is_a_valid_call_in_every_format(seed: u64) {
        for format in FORMATS.into_iter().chain([HARMONY]) {
            let model = model_with(&template(format), &ENDS.map(str::as_bytes));
            for choice in [ToolChoice::Required, ToolChoice::Name("find".into())] {
                let chat = with_tools(choice.clone());
                let tokens = babble(&mut grammar_matcher(&model, &request(&chat, None)).unwrap(), seed);
                let written = model.decode(&tokens);
                let outcome = collect(reply(&model, &chat, &[]), tokens);
                prop_assert!(outcome.text.is_empty() && !outcome.calls.is_empty(), "{written}");
                outcome.calls.iter().for_each(assert_fits);
                if choice != ToolChoice::Required {
                    prop_assert_eq!((outcome.calls.len(), &*outcome.calls[0].0), (1, "find"));
                }
            }
        }
    }

    #[test]
    fn drafts_get_the_masks_of_a_plain_reply_and_leave_no_trace(
        seed: u64,
        drafts in prop::collection::vec((0..6usize, prop::option::of(0..=END), any::<bool>()), 1..30),
    ) {
        let model = model_with(&template(FORMATS[0]), &ENDS.map(str::as_bytes));
        let request = request(&with_tools(ToolChoice::Required), None);
        let tokens = babble(&mut grammar_matcher(&model, &request).unwrap(), seed);
        let mut plain = grammar_matcher(&model, &request).unwrap();
        let mask_before = |&token: &u32| (plain.allowed().unwrap(), plain.push(token).unwrap()).0;
        let masks: Vec<_> = tokens.iter().map(mask_before).collect();

        let mut matcher = grammar_matcher(&model, &request).unwrap();
        for (at, &(length, stray, waits)) in (0..tokens.len()).zip(drafts.iter().cycle()) {
            prop_assert_eq!(&matcher.allowed().unwrap(), &masks[at]);
            let end = (at + length).min(tokens.len() - 1);
            let patience = Duration::from_secs(if waits { 30 } else { 0 });
            let mask = matcher.mask_after(&tokens[at..end], patience).map(|it| &it.allowed);
            prop_assert!(mask == Some(&masks[end]) || mask.is_none() && !waits);
            if let Some(stray) = stray {
                let draft = [&tokens[at..end], &[stray]].concat();
                let is_allowed = masks[end][stray as usize / 32] >> (stray % 32) & 1 == 1;
                prop_assert!(matcher.mask_after(&draft, patience).is_none() || is_allowed);
            }
            matcher.push(tokens[at]).unwrap();
        }
    }

    #[test]
    fn a_resumed_matcher_allows_what_the_first_did(seed: u64) {
        let model = model(PLAIN);
        let whole = request(&question(), Some(json!({"type": "array", "maxItems": 3})));
        let tokens = babble(&mut grammar_matcher(&model, &whole).unwrap(), seed);
        let text = model.decode(&tokens[..tokens.len() - 1]);
        prop_assert!(text.starts_with('[') && text.ends_with(']'));
        let resume = tokens[..tokens.len() / 2].to_vec();
        let mut first = grammar_matcher(&model, &whole).unwrap();
        resume.iter().for_each(|&token| first.push(token).unwrap());
        let mut second = grammar_matcher(&model, &GenerationRequest { resume, ..whole }).unwrap();
        prop_assert_eq!(allowed(&mut first), allowed(&mut second));
    }
}

#[test]
fn reasoning_is_free_and_the_answer_is_not() {
    let schema = Some(json!({"type": "boolean"}));
    let (thinker, plain) = (model_with(PLAIN, &[b"<think>"]), model(PLAIN));
    let asked = request(&question(), schema.clone());
    assert!(accepts(&thinker, &asked, "<think>\nSo {.</think>\n\ntrue"));
    assert!(accepts(&thinker, &asked, "true") && accepts(&plain, &asked, "true"));
    assert!(!accepts(&thinker, &asked, "<think>Hm.</think>Yes"));
    assert!(!accepts(&thinker, &asked, "<think>true"));
    assert!(!accepts(&plain, &asked, "<think></think>true"));
    let unthinking = Chat { enable_thinking: Some(false), ..question() };
    assert!(!accepts(&thinker, &request(&unthinking, schema), "<think></think>true"));

    let opened = model(&PLAIN.replace("[assistant]", "[assistant]<think>"));
    assert!(accepts(&opened, &asked, "Hm.</think>false") && !accepts(&opened, &asked, "false"));
    let harmony = model(&template(HARMONY));
    let answer = "<|channel|>final<|message|>true";
    let thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant";
    assert!(accepts(&harmony, &asked, answer));
    assert!(accepts(&harmony, &asked, &format!("{thought}{answer}")));
}

#[test]
fn a_schema_leaves_offered_tools_usable_and_calls_can_be_limited_to_one() {
    let model = model(&template(FORMATS[0]));
    let call = "<tool_call>\n{\"name\": \"find_all\", \"arguments\": {}}\n</tool_call>";
    let either = request(&with_tools(ToolChoice::Auto), Some(json!({"type": "null"})));
    assert!(accepts(&model, &either, "null") && accepts(&model, &either, call));
    let (required, twice) = (with_tools(ToolChoice::Required), format!("{call}\n{call}"));
    assert!(accepts(&model, &request(&required, None), &twice));
    let serial = Chat { parallel_calls: Some(false), ..required };
    assert!(!accepts(&model, &request(&serial, None), &twice));
}

#[test]
fn a_call_is_required_only_if_its_format_can_carry_its_names() {
    let call = |format: &str, name: &str, key: &str| {
        let model = model_with(&template(format), &ENDS.map(str::as_bytes));
        let parameters = json!({"properties": {key: {"const": 1}}, "required": [key]});
        let tools = vec![json!({"name": name, "parameters": parameters})];
        let chat = Chat { tools, tool_choice: ToolChoice::Name(name.into()), ..question() };
        let mut matcher = grammar_matcher(&model, &request(&chat, None))?;
        let outcome = collect(reply(&model, &chat, &[]), babble(&mut matcher, 1));
        assert_eq!(outcome.calls, [(name.to_owned(), json!({key: 1}))], "{format}");
        Ok::<(), GenerationError>(())
    };
    for format in FORMATS.into_iter().chain([HARMONY]) {
        call(format, "files/read.all", "dc:title").unwrap();
        for (name, key) in [("find", "a>b"), ("find", " a"), ("a <{b>", "a")] {
            let refusal = call(format, name, key).err();
            assert!(refusal.is_none_or(|error| error.message.contains("cannot write")));
        }
    }
    assert!(call(FORMATS[1], "find", "a>b").is_err());
}

#[test]
fn what_cannot_be_enforced_is_refused_with_the_cause() {
    let model = model(PLAIN);
    let cause = |chat: &Chat, schema| {
        grammar_matcher(&model, &request(chat, schema)).err().unwrap().message
    };
    for (schema, expected) in [
        (json!({"type": "text"}), "text"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"const": "x".repeat(1 << 20)}), "limit"),
        (json!({"minItems": ["界".repeat(40)]}), "minItems must be"),
    ] {
        let message = cause(&question(), Some(schema));
        assert!(message.contains(expected) && message.len() < 400, "{message}");
    }
    assert!(cause(&with_tools(ToolChoice::Name("other".into())), None).contains("other"));
    let begun =
        chat(json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "{"}]));
    assert!(cause(&begun, Some(json!({}))).contains("continues"));
}

#[test]
fn a_forced_text_is_proposed_in_its_longest_tokens() {
    let model = model_with(PLAIN, &[b"ye", b"yes", b"yet"]);
    let grammar = Some(exo_types::generation::Grammar::Regex("yes!(a|b)".into()));
    let request = GenerationRequest { grammar, ..request(&question(), None) };
    let mut matcher = grammar_matcher(&model, &request).unwrap();
    let mut drafts = Vec::new();
    while let Some(token) = matcher.mask_after(&drafts, Duration::from_secs(30)).unwrap().forced {
        drafts.push(token);
    }
    let texts: Vec<_> = drafts.iter().map(|&token| model.decode(&[token])).collect();
    assert_eq!(texts, ["yes", "!"]);
}
