//! Kimi K3's reply, which is that of most models once the tags around its answer are taken out.

use std::sync::Arc;

use exo_types::generation::ToolCall;

use super::scanner::Scanner;
use super::sections::Sections;
use super::{Delta, Markers, Syntax};
use crate::xtml::{CLOSE_MESSAGE, CLOSE_RESPONSE, CLOSE_THINK, OPEN_RESPONSE};

pub struct Xtml {
    tags: Scanner,
    sections: Sections,
}

impl Xtml {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        let tags = Scanner::new([CLOSE_THINK, OPEN_RESPONSE, CLOSE_RESPONSE, CLOSE_MESSAGE]);
        Self { tags, sections: Sections::new(syntax) }
    }

    pub fn in_reasoning(&self) -> bool {
        self.sections.in_reasoning()
    }

    pub fn push(&mut self, character: char, delta: &mut Delta) {
        let mut released = String::new();
        let tag = self.tags.push(character, &mut released);
        // The model may go from its reasoning straight to its calls.
        if tag == Some(CLOSE_THINK) && self.sections.in_reasoning() {
            released += Markers::XTML.close;
        }
        released.chars().for_each(|character| self.sections.push(character, delta));
    }

    /// As [`Sections::finish`]. A tag that was cut off is not text.
    pub fn finish(mut self, ended: bool, delta: &mut Delta) -> Vec<ToolCall> {
        let held = self.tags.take_held();
        if !held.contains("|>") {
            held.chars().for_each(|character| self.sections.push(character, delta));
        }
        self.sections.finish(ended, delta)
    }
}
