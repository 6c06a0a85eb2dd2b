//! Z-Image's and FLUX.2 klein's prompt: one message from the user, in the chat template.

use std::borrow::Cow;

use exo_checkpoint::diffusion::TokenizedPrompt;
use exo_types::generation::GenerationError;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::{Folder, ids};
use crate::files::{TemplateSource, TextError};
use crate::prompt::load_error;
use crate::sandbox::{Fault, Job, Sandbox};

/// What Qwen3's template makes of one message, for a conversion that has lost it.
const QWEN3: &str = concat!(
    "<|im_start|>user\n{{ messages[0].content }}<|im_end|>\n<|im_start|>assistant",
    "{{ '\n' if enable_thinking else '\n<think>\n\n</think>\n\n' }}",
);
const PROBE: &str = "A probe";

pub(super) struct Templated {
    tokenizer: Tokenizer,
    source: String,
    sandbox: Sandbox,
    /// All but the messages.
    variables: Value,
    max_tokens: usize,
    padding: Option<u32>,
}

impl Templated {
    pub(super) fn new(
        folder: Folder,
        enable_thinking: bool,
        max_tokens: usize,
        is_padded: bool,
    ) -> Result<Self, TextError> {
        let built_in = || TemplateSource { path: folder.files.dir.clone(), text: QWEN3.into() };
        let TemplateSource { path, text } =
            folder.files.template("default")?.unwrap_or_else(built_in);
        let mut variables = Value::from(folder.files.special_tokens.clone());
        variables["add_generation_prompt"] = true.into();
        variables["enable_thinking"] = enable_thinking.into();
        variables["tools"] = Value::Null;
        let padding = is_padded.then(|| folder.special_id("pad_token", "<|endoftext|>"));
        let format = Self {
            padding: padding.transpose()?,
            tokenizer: folder.tokenizer,
            source: text,
            sandbox: Sandbox::default(),
            variables,
            max_tokens,
        };
        if !format.render(PROBE).map_err(|fault| load_error(&path, &fault))?.contains(PROBE) {
            return Err(TextError::new(&path, "the chat template leaves the prompt out"));
        }
        Ok(format)
    }

    fn render(&self, prompt: &str) -> Result<String, Fault> {
        let mut variables = self.variables.clone();
        variables["messages"] = json!([{"role": "user", "content": prompt}]);
        let source = self.source.as_str().into();
        Ok(self.sandbox.run(&Job::Render { source, variables: Cow::Owned(variables) })?.text)
    }

    pub(super) fn tokenize(&self, prompt: &str) -> Result<TokenizedPrompt, GenerationError> {
        let text = self
            .render(prompt)
            .map_err(|fault| fault.into_error("prompt", "the model's template failed"))?;
        let mut ids = ids(&self.tokenizer, &text)?;
        if ids.is_empty() {
            return Err(GenerationError::invalid("prompt", "the prompt has no tokens"));
        }
        ids.truncate(self.max_tokens);
        let unpadded = ids.len();
        if let Some(padding) = self.padding {
            ids.resize(self.max_tokens, padding);
        }
        Ok(TokenizedPrompt { ids, unpadded, ..TokenizedPrompt::default() })
    }
}
