//! The prompt that asks a language model whether a document answers a query.
//!
//! As in sentence-transformers and vLLM, it is a chat template that knows the roles `query` and
//! `document`, and that takes an instruction as the system message.

use std::borrow::Cow;

use exo_types::generation::GenerationError;
use serde_json::{Value, json};

use super::probes::probe_text;
use super::template::load_error;
use crate::files::{ModelFiles, TextError, read_json};
use crate::sandbox::{Fault, Job, Sandbox};

/// What Qwen3-Reranker was trained on. Its first release, and so many conversions, have only the
/// chat model's template.
const QWEN3_RERANKER: &str = concat!(
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and ",
    "the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n",
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else ",
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n",
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n",
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\n\n' }}",
);

pub struct PairTemplate {
    source: String,
    sandbox: Sandbox,
    /// All but the messages.
    variables: Value,
    takes_instruction: bool,
}

impl PairTemplate {
    /// `is_qwens` says that the model is a Qwen3 that answers "yes" or "no".
    pub fn load(files: &ModelFiles, is_qwens: bool) -> Result<Self, TextError> {
        let settings_path = files.dir.join("sentence_bert_config.json");
        let settings = read_json(&settings_path)?;
        let options = &settings["processing_kwargs"]["chat_template"];
        if !options["chat_template"].is_null() {
            let reason = "it chooses another chat template, which is not supported";
            return Err(TextError::new(&settings_path, reason));
        }
        let mut variables = files.special_tokens.clone();
        variables.insert("add_generation_prompt".into(), false.into());
        variables.extend(options.as_object().cloned().unwrap_or_default());
        let mut template = Self {
            source: String::new(),
            sandbox: Sandbox::default(),
            variables: variables.into(),
            takes_instruction: false,
        };

        let [instruction, query, document] = [0, 1, 2].map(probe_text);
        let own = files.template("default")?;
        let path = own.as_ref().map_or(&files.dir, |own| &own.path).clone();
        let built_in = is_qwens.then(|| QWEN3_RERANKER.to_owned());
        for source in own.map(|own| own.text).into_iter().chain(built_in) {
            template.source = source;
            let probe = |instruction| match template.run(instruction, &query, &document) {
                Err(Fault::Refused(_)) => Ok(String::new()),
                outcome => outcome.map_err(|fault| load_error(&path, &fault)),
            };
            let prompt = probe(None)?;
            if prompt.contains(&query) && prompt.contains(&document) {
                let takes_instruction = probe(Some(instruction.as_str()))?.contains(&instruction);
                return Ok(Self { takes_instruction, ..template });
            }
        }
        let reason = "this reranker needs a chat template that writes messages with the roles \
                      query and document; put one in chat_template.jinja";
        Err(TextError::new(&path, reason))
    }

    pub fn check_instruction(&self, instruction: Option<&str>) -> Result<(), GenerationError> {
        if instruction.is_some() && !self.takes_instruction {
            let message = "this model's template takes no instruction";
            return Err(GenerationError::invalid("instruction", message));
        }
        Ok(())
    }

    pub fn render(
        &self,
        instruction: Option<&str>,
        query: &str,
        document: &str,
    ) -> Result<String, GenerationError> {
        self.run(instruction, query, document)
            .map_err(|fault| fault.into_error("query", "the model's template failed"))
    }

    fn run(&self, instruction: Option<&str>, query: &str, document: &str) -> Result<String, Fault> {
        let system = instruction.map(|text| ("system", text));
        let messages = system.into_iter().chain([("query", query), ("document", document)]);
        let mut variables = self.variables.clone();
        variables["messages"] =
            messages.map(|(role, content)| json!({"role": role, "content": content})).collect();
        let job = Job::Render { source: Cow::from(&self.source), variables: Cow::Owned(variables) };
        Ok(self.sandbox.run(&job)?.text)
    }
}
