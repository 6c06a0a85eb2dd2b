//! What a request means where its fields interact or are left unset. A node and an in-process
//! model both go through here, so that they answer alike.

use super::{Chat, GenerationRequest, Prompt, tool_result};
use crate::ModelCard;

impl GenerationRequest {
    /// Normalizes a chat, and fills the unset sampling fields from the model's card.
    pub fn normalize(&mut self, card: Option<&ModelCard>) {
        let mut thinking = None;
        if let Prompt::Chat(chat) = &mut self.prompt {
            chat.normalize();
            thinking = chat.enable_thinking;
        }
        if let Some(card) = card {
            let defaults = card.sampling_table(thinking);
            self.sampling = std::mem::take(&mut self.sampling).or_defaults(&defaults);
        }
    }

    /// The request for one of `n` choices, which differ only in their seed. Without a seed, each
    /// draws its own.
    #[must_use]
    pub fn for_choice(mut self, index: u32) -> Self {
        self.sampling.seed = self.sampling.seed.map(|seed| seed.wrapping_add(index.into()));
        self
    }

    /// How many of the reply's tool calls the caller gets.
    pub fn max_tool_calls(&self) -> usize {
        match &self.prompt {
            Prompt::Chat(Chat { parallel_calls: Some(false), .. }) => 1,
            _ => usize::MAX,
        }
    }
}

impl Chat {
    /// Couples thinking with effort, and flattens tools' results. A second call changes nothing.
    pub fn normalize(&mut self) {
        // Some templates read only the switch and others only the effort, so each implies the other.
        match (self.enable_thinking, self.reasoning_effort.as_deref()) {
            (None, Some(effort)) => self.enable_thinking = Some(effort != "none"),
            (Some(true), None) => self.reasoning_effort = Some("medium".into()),
            (Some(false), None) => self.reasoning_effort = Some("none".into()),
            (None, None) | (Some(_), Some(_)) => {}
        }
        // Anthropic's name for OpenAI's highest effort.
        if self.reasoning_effort.as_deref() == Some("max") {
            self.reasoning_effort = Some("xhigh".into());
        }
        for message in &mut self.messages {
            if let Some(fields) = message.as_object_mut()
                && fields.get("role").is_some_and(|role| role == "tool")
            {
                tool_result::flatten(fields, self.omit_tool_image_links);
            }
        }
    }
}
