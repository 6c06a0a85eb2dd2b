//! Separates calls from text, and decides what becomes of one that breaks.
//!
//! A parsing function returns `None` when the text does not go on as its format says, or has ended.

use std::mem::take;
use std::sync::Arc;

use parking_lot::Mutex;

use super::cursor::Cursor;
use super::schema::Schema;
use super::values::Literal;
use super::writer::{Output, Target, Writer};
use super::{CallFormat, Tools, tagged};

/// A broken call may be read to the end of the reply before it fails, so only this many are tried.
const MAX_BROKEN_CALLS: usize = 32;

pub(super) struct Parser<'a> {
    pub(super) cursor: Cursor,
    /// The call being read. It ends only when what follows shows that its last argument is whole.
    pub(super) call: Option<OpenCall<'a>>,
    format: CallFormat,
    tools: &'a Tools,
    output: Arc<Mutex<Output>>,
    next_index: u32,
    /// Where the last call ended, if there has been one.
    call_end: Option<usize>,
    /// White space at the end of the text. Before a call, or after the last, it is layout.
    space: String,
}

pub(super) struct OpenCall<'a> {
    pub(super) writer: Writer,
    pub(super) schema: Schema<'a>,
}

impl<'a> Parser<'a> {
    pub(super) fn new(
        format: CallFormat,
        tools: &'a Tools,
        cursor: Cursor,
        output: Arc<Mutex<Output>>,
        next_index: u32,
    ) -> Self {
        let space = String::new();
        Self { cursor, call: None, format, tools, output, next_index, call_end: None, space }
    }

    /// Text with blocks of calls in it.
    pub(super) async fn reply(mut self) {
        let mut broken = 0;
        let bare = self.format.bare_openers();
        if !bare.is_empty() && self.cursor.peek().await.is_some_and(|it| bare.contains(&it)) {
            broken += usize::from(!self.try_block().await);
        }
        loop {
            if broken < MAX_BROKEN_CALLS && self.is_at_opener().await {
                broken += usize::from(!self.try_block().await);
            } else if let Some(character) = self.cursor.next().await {
                self.text(character);
            } else {
                return self.end_text();
            }
        }
    }

    /// The body of a Harmony message to `recipient`.
    pub(super) async fn message(mut self, recipient: &str) {
        if self.message_call(recipient).await.is_some() {
            return self.complete();
        }
        if !self.abandon().await {
            format!("to={recipient} ").chars().for_each(|character| self.text(character));
            self.cursor.rewind(0);
        }
        while let Some(character) = self.cursor.next().await {
            self.text(character);
        }
        self.end_text();
    }

    async fn message_call(&mut self, recipient: &str) -> Option<()> {
        let name = match recipient.strip_prefix("functions.") {
            Some(name) if !self.tools.is_empty() => name,
            None if self.tools.offers(recipient) => recipient,
            _ => return None,
        };
        self.begin(None, name)?;
        self.cursor.sees("{").await.then_some(())?;
        self.arguments(Literal::Json).await?;
        self.cursor.is_done().await.then_some(())
    }

    pub(super) fn is_in_call(&self) -> bool {
        self.call.is_some()
    }

    /// A tool that was not offered is still a call, so that the client can tell the model so. But
    /// where calls have no marker, only the name tells one from an answer in JSON.
    pub(super) fn begin(&mut self, id: Option<&str>, name: &str) -> Option<()> {
        let is_bare = !self.format.bare_openers().is_empty();
        if !self.tools.offers(name) && (is_bare || !is_name(name)) {
            return None;
        }
        let writer = Writer::for_call(Target {
            output: self.output.clone(),
            index: self.next_index,
            id: id.map(str::to_owned),
            name: name.to_owned(),
        });
        self.call = Some(OpenCall { writer, schema: self.tools.schema(name) });
        Some(())
    }

    pub(super) fn complete(&mut self) {
        if let Some(call) = self.call.take() {
            call.writer.complete();
            self.count_call();
        }
    }

    /// Gives up on the call being read. Returns whether the client has been told of it.
    async fn abandon(&mut self) -> bool {
        let Some(call) = self.call.take().filter(|call| call.writer.is_announced()) else {
            return false;
        };
        call.writer.abandon();
        self.skip_block().await;
        self.count_call();
        true
    }

    /// The rest of a broken call is not text, and a call that its arguments quote is not a call.
    async fn skip_block(&mut self) {
        // A Harmony message ends where its reader's input does.
        let closer = if self.format == CallFormat::Harmony { "" } else { self.format.closer() };
        loop {
            let has_ended = match closer {
                "" => self.is_at_opener().await,
                _ => self.cursor.eat_here(closer).await,
            };
            if has_ended || self.cursor.next().await.is_none() {
                return;
            }
        }
    }

    fn count_call(&mut self) {
        self.next_index += 1;
        self.call_end = Some(self.cursor.position());
        self.space.clear();
    }

    async fn is_at_opener(&mut self) -> bool {
        let start = self.cursor.position();
        let is_there = self.eat_opener().await;
        self.cursor.rewind(start);
        is_there
    }

    async fn eat_opener(&mut self) -> bool {
        for opener in self.format.openers() {
            if self.cursor.eat_here(opener).await {
                return true;
            }
        }
        false
    }

    /// Returns whether the block was well formed. If not, leaves the cursor where its text starts.
    async fn try_block(&mut self) -> bool {
        let start = self.cursor.position();
        if self.block().await.is_some() {
            self.complete();
            return true;
        }
        self.abandon().await;
        if let Some(end) = self.call_end.filter(|&end| end > start) {
            self.cursor.rewind(end);
            return false;
        }
        self.cursor.rewind(start);
        self.eat_opener().await;
        // Its `<function=` must not be read as a call of its own.
        self.cursor.eat("<function=").await;
        let opening = self.cursor.since(start).to_owned();
        opening.chars().for_each(|character| self.text(character));
        false
    }

    async fn block(&mut self) -> Option<()> {
        let opened = self.cursor.eat(self.format.openers().first()?).await;
        match self.format {
            CallFormat::Json | CallFormat::Nemotron | CallFormat::Llama => self.objects().await?,
            CallFormat::Phi | CallFormat::Granite3 => self.objects().await?,
            CallFormat::Mistral | CallFormat::MistralNamed => self.mistral().await?,
            CallFormat::Pythonic => self.pythonic().await?,
            CallFormat::Llama4 | CallFormat::Llama4Json => self.llama4().await?,
            CallFormat::MiniMaxM3 => self.elements().await?,
            CallFormat::Kimi => self.kimi().await?,
            CallFormat::Xtml => self.xtml().await?,
            CallFormat::DeepSeekV31 => self.deepseek().await?,
            CallFormat::Gemma => self.gemma().await?,
            CallFormat::Xml => self.tagged(&tagged::XML).await?,
            CallFormat::Mimo => self.tagged(&tagged::MIMO).await?,
            CallFormat::MiniMax => self.tagged(&tagged::MINIMAX).await?,
            CallFormat::DeepSeekV32 | CallFormat::DeepSeekV4 => self.tagged(&tagged::DSML).await?,
            CallFormat::DeepSeekV41 => self.tagged(&tagged::SPACED_DSML).await?,
            CallFormat::Glm => self.glm().await?,
            CallFormat::Harmony => return None,
        }
        let closed = self.cursor.eat(self.format.closer()).await;
        (closed || !opened || self.cursor.has_stopped().await).then_some(())
    }

    fn text(&mut self, character: char) {
        self.space.push(character);
        if !character.is_whitespace() {
            self.output.lock().text += &take(&mut self.space);
        }
    }

    fn end_text(self) {
        if self.call_end.is_none() {
            self.output.lock().text += &self.space;
        }
    }
}

fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}
