//! The keyword arguments of `Model.chat`, `Model.complete` and `Node.chat`, as a request.

use exo_types::generation::{Chat, GenerationRequest, Prompt, ToolChoice};
use exo_types::sampling::Sampling;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Error, Kind};
use crate::json::Json;

/// `**options`.
pub(crate) type Keywords = Json<Map<String, Value>>;

/// The options besides the fields of [`Sampling`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Options {
    max_tokens: Option<u32>,
    stop: Option<Stop>,
    json_schema: Option<Value>,
    tool_choice: ToolChoice,
    parallel_tool_calls: Option<bool>,
    top_logprobs: Option<u32>,
    use_prefix_cache: Option<bool>,
    speculate: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

pub(crate) fn chat(
    messages: Json<Vec<Value>>,
    tools: Option<Json<Vec<Value>>>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<String>,
) -> Chat {
    Chat {
        messages: messages.0,
        tools: tools.map(|tools| tools.0).unwrap_or_default(),
        enable_thinking,
        reasoning_effort,
        ..Chat::default()
    }
}

pub(crate) fn build(
    model: &str,
    mut prompt: Prompt,
    keywords: Option<Keywords>,
) -> Result<GenerationRequest, Error> {
    let (options, sampling) = parse(keywords.map(|keywords| keywords.0).unwrap_or_default())?;
    if let Prompt::Chat(chat) = &mut prompt {
        chat.tool_choice = options.tool_choice;
        chat.parallel_calls = options.parallel_tool_calls;
    } else if options.tool_choice != ToolChoice::Auto {
        return Err(Kind::InvalidRequest.error("tool_choice needs a chat with tools"));
    }
    Ok(GenerationRequest {
        json_schema: options.json_schema,
        max_tokens: options.max_tokens,
        sampling,
        stop: match options.stop {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
            None => Vec::new(),
        },
        top_logprobs: options.top_logprobs,
        use_prefix_cache: options.use_prefix_cache.unwrap_or(true),
        speculate: options.speculate.unwrap_or(true),
        ..GenerationRequest::new(model, prompt)
    })
}

fn parse(mut given: Map<String, Value>) -> Result<(Options, Sampling), Error> {
    fn both(given: &Value) -> serde_json::Result<(Options, Sampling)> {
        Ok((Options::deserialize(given)?, Sampling::deserialize(given)?))
    }
    given.retain(|_, value| !value.is_null());
    let known = [json!(Options::default()), json!(Sampling::default())];
    // One at a time, so that the error can name the option.
    for (name, value) in &given {
        if known.iter().all(|fields| fields.get(name).is_none()) {
            return Err(Kind::InvalidRequest.error(format!("there is no option named {name}")));
        }
        both(&json!({ name: value }))
            .map_err(|cause| Kind::InvalidRequest.error(format!("{name}: {cause}")))?;
    }
    both(&Value::Object(given)).map_err(|cause| Kind::InvalidRequest.error(cause))
}
