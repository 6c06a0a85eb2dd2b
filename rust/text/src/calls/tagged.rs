//! The formats that put each argument between tags. They look like XML, but nothing is escaped.

use serde_json::Value;

use super::cursor::Cursor;
use super::parser::Parser;
use super::schema::Schema;
use super::values::Literal;
use crate::xtml::attribute;

pub(super) struct Tags {
    call: [&'static str; 2],
    parameter: [&'static str; 2],
    /// Whether a value stands on lines of its own.
    padded: bool,
}

pub(super) const XML: Tags = Tags {
    call: ["<function=", "</function>"],
    parameter: ["<parameter=", "</parameter>"],
    padded: true,
};
pub(super) const MIMO: Tags = Tags { padded: false, ..XML };
pub(super) const MINIMAX: Tags = Tags {
    call: ["<invoke name=", "</invoke>"],
    parameter: ["<parameter name=", "</parameter>"],
    padded: false,
};
pub(super) const DSML: Tags = Tags {
    call: ["<｜DSML｜invoke name=", "</｜DSML｜invoke>"],
    parameter: ["<｜DSML｜parameter name=", "</｜DSML｜parameter>"],
    padded: false,
};
pub(super) const SPACED_DSML: Tags = Tags {
    call: ["<｜DSML｜ invoke name=", "</｜DSML｜ invoke>"],
    parameter: ["<｜DSML｜ parameter name=", "</｜DSML｜ parameter>"],
    padded: false,
};
const GLM: Tags = Tags {
    call: ["<tool_call>", "</tool_call>"],
    parameter: ["<arg_key>", "</arg_value>"],
    padded: false,
};
const XTML: Tags = Tags {
    call: ["<|open|>call", "<|close|>call<|sep|>"],
    parameter: ["<|open|>argument", "<|close|>argument<|sep|>"],
    padded: false,
};

/// What the format says of a value's type. Only DSML and XTML say anything.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Marked {
    String,
    Json,
    /// `007` is written the same way whether it is a string or a number.
    Neither,
}

impl Parser<'_> {
    pub(super) async fn tagged(&mut self, tags: &Tags) -> Option<()> {
        loop {
            self.cursor.expect(tags.call[0]).await?;
            let name = self.cursor.until(">").await?;
            self.begin(None, unquoted(&name))?;
            while self.cursor.eat(tags.parameter[0]).await {
                let tag = self.cursor.until(">").await?;
                let (key, is_string) = tag.rsplit_once(" string=").unwrap_or((&tag, ""));
                let marked = match unquoted(is_string) {
                    "true" => Marked::String,
                    "false" => Marked::Json,
                    _ => Marked::Neither,
                };
                self.argument(tags, unquoted(key), marked).await?;
            }
            self.cursor.expect(tags.call[1]).await?;
            if !self.cursor.sees(tags.call[0]).await {
                return Some(());
            }
            self.complete();
        }
    }

    /// `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>…`
    pub(super) async fn glm(&mut self) -> Option<()> {
        let start = self.cursor.position();
        // With no arguments and no closing marker, the name runs to the end of the reply.
        if self.cursor.word(|it| it == '<').await.is_none() && !self.cursor.has_run_out() {
            return None;
        }
        let name = self.cursor.since(start).trim().to_owned();
        self.begin(None, &name)?;
        while self.cursor.eat(GLM.parameter[0]).await {
            let key = self.cursor.until("</arg_key>").await?;
            self.cursor.expect("<arg_value>").await?;
            self.argument(&GLM, key.trim(), Marked::Neither).await?;
        }
        Some(())
    }

    /// A call has an element for each argument, or one that holds them all as JSON.
    pub(super) async fn xtml(&mut self) -> Option<()> {
        loop {
            self.cursor.expect(XTML.call[0]).await?;
            let name = attribute(&self.cursor.until("<|sep|>").await?, "tool")?;
            self.begin(None, &name)?;
            if self.cursor.eat("<|open|>json").await {
                self.cursor.until("<|sep|>").await?;
                self.arguments(Literal::Json).await?;
                self.cursor.expect("<|close|>json<|sep|>").await?;
            } else {
                while self.cursor.eat(XTML.parameter[0]).await {
                    let tag = self.cursor.until("<|sep|>").await?;
                    let marked = match attribute(&tag, "type").as_deref() {
                        None => Marked::Neither,
                        Some("string") => Marked::String,
                        Some(_) => Marked::Json,
                    };
                    self.argument(&XTML, &attribute(&tag, "key")?, marked).await?;
                }
            }
            self.cursor.expect(XTML.call[1]).await?;
            if !self.cursor.sees(XTML.call[0]).await {
                return Some(());
            }
            self.complete();
        }
    }

    /// A value and its closing tag.
    async fn argument(&mut self, tags: &Tags, key: &str, marked: Marked) -> Option<()> {
        let (cursor, call) = (&mut self.cursor, self.call.as_mut()?);
        let (writer, schema) = (&mut call.writer, call.schema.field(key));
        writer.key(key);
        if tags.padded {
            cursor.eat_here("\n").await;
        }
        let may_be_text = marked != Marked::Json && schema.may_be("string");
        if may_be_text
            && (marked == Marked::String || !sees_json(cursor, &schema, tags.parameter[1]).await)
        {
            writer.open('"', '"');
            while !tags.eat_value_end(cursor).await {
                writer.character(cursor.next().await?);
            }
            writer.close();
            return Some(());
        }

        let start = cursor.position();
        let is_nested = match cursor.peek().await? {
            '{' => schema.may_be("object"),
            '[' => schema.may_be("array"),
            _ => false,
        };
        if is_nested && !may_be_text && marked != Marked::String {
            if Literal::Json.value(cursor, writer, &schema, 0).await.is_some() {
                cursor.skip_space().await;
                if tags.eat_value_end(cursor).await {
                    return Some(());
                }
            }
            cursor.rewind(start);
        }
        let mut text = String::new();
        while !tags.eat_value_end(cursor).await {
            text.push(cursor.next().await?);
        }
        let value = match marked {
            Marked::String => Value::from(text),
            Marked::Json => serde_json::from_str(&text).unwrap_or_else(|_| schema.read(text)),
            Marked::Neither => schema.read(text),
        };
        // What began as JSON and was not is given as text, for the client to judge.
        writer.retract();
        writer.value(&schema.coerce(value, 0));
        Some(())
    }
}

impl Tags {
    /// A value may itself contain its closing tag. The real one is followed by another parameter,
    /// by the end of the call, or by nothing.
    async fn eat_value_end(&self, cursor: &mut Cursor) -> bool {
        let start = cursor.position();
        if self.padded {
            cursor.eat_here("\n").await;
        }
        let is_end = cursor.eat_here(self.parameter[1]).await
            && (cursor.is_done().await
                || cursor.sees(self.parameter[0]).await
                || cursor.sees(self.call[1]).await);
        if !is_end {
            cursor.rewind(start);
        }
        is_end
    }
}

/// Looks ahead for as long as the value may be JSON of a type other than string, up to `end`.
pub(super) async fn sees_json(cursor: &mut Cursor, schema: &Schema<'_>, end: &str) -> bool {
    let kinds: &[&str] = match cursor.peek().await {
        None | Some('"') => &[],
        Some('{') => &["object"],
        Some('[') => &["array"],
        Some(_) => &["null", "boolean", "number", "integer"],
    };
    let start = cursor.position();
    let is_json = kinds.iter().any(|kind| schema.may_be(kind))
        && Literal::Json.whole(cursor).await.is_some()
        && cursor.sees(end).await;
    cursor.rewind(start);
    is_json
}

pub(super) fn unquoted(text: &str) -> &str {
    text.trim().trim_matches(['"', '\''])
}
