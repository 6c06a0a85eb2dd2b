//! The keyword arguments of `chat` and `complete`, on a `Model` or a `Node`, as a request.

use exo_types::generation::{Chat, GenerationRequest, Grammar, Prompt, ToolChoice};
use exo_types::sampling::Sampling;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyType};
use pyo3_stub_gen::{PyStubType, TypeInfo};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::error::{Error, Kind};
use crate::json::Json;

/// `**options`. A Pydantic class as the `json_schema` stands for its schema.
pub(crate) struct Keywords(pub(crate) Map<String, Value>);

impl FromPyObject<'_, '_> for Keywords {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let keywords = object.cast::<PyDict>()?.copy()?;
        if let Some(schema) = keywords.get_item("json_schema")?
            && let Some(schema) = schema_of_class(&schema)?
        {
            keywords.set_item("json_schema", schema)?;
        }
        keywords.as_any().extract().map(|Json(keywords)| Self(keywords))
    }
}

/// A Pydantic class is known by its method, so that Pydantic need not be imported.
fn schema_of_class<'py>(given: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    if given.hasattr("model_json_schema")? {
        given.call_method0("model_json_schema").map(Some)
    } else if given.is_instance_of::<PyType>() {
        let message = format!("json_schema takes a dict or a Pydantic model's class, not {given}");
        Err(Kind::InvalidRequest.raise(message))
    } else {
        Ok(None)
    }
}

impl PyStubType for Keywords {
    fn type_output() -> TypeInfo {
        TypeInfo::any()
    }
}

/// The options that are fields of [`GenerationRequest`], which reads them.
const REQUEST_FIELDS: [&str; 12] = [
    "max_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "json_schema",
    "top_logprobs",
    "echo",
    "prompt_logprobs",
    "add_special_tokens",
    "use_prefix_cache",
    "speculate",
];

/// The options besides those and the fields of [`Sampling`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Options {
    grammar: Option<String>,
    regex: Option<String>,
    choices: Option<Vec<String>>,
    suffix: Option<String>,
    #[serde(flatten)]
    chat: ChatOptions,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct ChatOptions {
    tool_choice: ToolChoice,
    parallel_tool_calls: Option<bool>,
    chat_template_kwargs: Map<String, Value>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    truncate: bool,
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

/// The prompt of `complete`.
pub(crate) fn continuation(prompt: Json<Value>) -> Result<Prompt, Error> {
    match prompt.0 {
        Value::String(text) => Ok(Prompt::Text(text)),
        other => serde_json::from_value(other).map(Prompt::Tokens).map_err(|_| {
            Kind::InvalidRequest.error("the prompt must be a string or a list of token ids")
        }),
    }
}

pub(crate) fn build(
    model: &str,
    prompt: Prompt,
    keywords: Option<Keywords>,
) -> Result<GenerationRequest, Error> {
    let (options, request) = parse(keywords.map(|keywords| keywords.0).unwrap_or_default())?;
    let grammars = [
        options.grammar.map(Grammar::Source),
        options.regex.map(Grammar::Regex),
        options.choices.map(Grammar::Choice),
    ];
    let mut grammars = grammars.into_iter().flatten();
    let grammar = grammars.next();
    if grammars.next().is_some() {
        return Err(Kind::InvalidRequest.error("give only one of grammar, regex and choices"));
    }
    let prompt = with_suffix(with_chat_options(prompt, options.chat)?, options.suffix)?;
    Ok(GenerationRequest { model: model.into(), prompt, grammar, ..request })
}

/// A chat with the options that decide its prompt, for rendering it.
pub(crate) fn with_options(chat: Chat, keywords: Option<Keywords>) -> Result<Chat, Error> {
    match build("", Prompt::Chat(chat), keywords)?.prompt {
        Prompt::Chat(chat) => Ok(chat),
        _ => unreachable!("no option turns a chat into another kind of prompt"),
    }
}

fn with_chat_options(prompt: Prompt, options: ChatOptions) -> Result<Prompt, Error> {
    match prompt {
        Prompt::Chat(chat) => Ok(Prompt::Chat(Chat {
            tool_choice: options.tool_choice,
            parallel_calls: options.parallel_tool_calls,
            template_kwargs: options.chat_template_kwargs,
            add_generation_prompt: options.add_generation_prompt,
            continue_final_message: options.continue_final_message,
            truncate: options.truncate,
            ..chat
        })),
        _ => {
            // A reply with no template makes no calls, so any limit on them holds.
            let given = json!(ChatOptions { parallel_tool_calls: None, ..options });
            let unset = json!(ChatOptions::default());
            let mut names = given.as_object().into_iter().flat_map(Map::keys);
            match names.find(|&name| given[name] != unset[name]) {
                Some(name) => Err(Kind::InvalidRequest.error(format!("{name} needs a chat"))),
                None => Ok(prompt),
            }
        }
    }
}

fn with_suffix(prompt: Prompt, suffix: Option<String>) -> Result<Prompt, Error> {
    match (prompt, suffix.filter(|suffix| !suffix.is_empty())) {
        (prompt, None) => Ok(prompt),
        (Prompt::Text(prefix), Some(suffix)) => Ok(Prompt::Infill { prefix, suffix }),
        _ => Err(Kind::InvalidRequest.error("suffix needs a prompt that is a text")),
    }
}

/// The request has a placeholder for its model and its prompt.
fn parse(mut given: Map<String, Value>) -> Result<(Options, GenerationRequest), Error> {
    fn both(given: Value) -> serde_json::Result<(Options, GenerationRequest)> {
        let mut request = json!({"model": "", "prompt": {"text": ""}, "sampling": given});
        for name in REQUEST_FIELDS {
            if let Some(value) = given.get(name) {
                request[name] = value.clone();
            }
        }
        Ok((serde_json::from_value(given)?, serde_json::from_value(request)?))
    }
    given.retain(|_, value| !value.is_null());
    if let Some(stop) = given.get_mut("stop").filter(|stop| stop.is_string()) {
        *stop = json!([stop.take()]);
    }
    let known = [json!(Options::default()), json!(Sampling::default())];
    // One at a time, so that the error can name the option.
    for (name, value) in &given {
        let is_known = known.iter().any(|fields| fields.get(name).is_some());
        if !is_known && !REQUEST_FIELDS.contains(&name.as_str()) {
            return Err(Kind::InvalidRequest.error(format!("there is no option named {name}")));
        }
        both(json!({ name: value }))
            .map_err(|cause| Kind::InvalidRequest.error(format!("{name}: {cause}")))?;
    }
    both(Value::Object(given)).map_err(|cause| Kind::InvalidRequest.error(cause))
}
