//! Reads a value in JSON, Python's or Gemma's notation, and writes it as JSON of the type that its
//! schema declares. A value that has that type already is written as it is read.

use std::pin::Pin;

use serde_json::Value;

use super::cursor::Cursor;
use super::schema::Schema;
use super::writer::Writer;

/// Gemma's quotation mark, between which nothing is escaped.
const GEMMA_QUOTE: &str = "<|\"|>";
/// serde_json parses 128 levels, which leaves room for the arguments' object.
pub const MAX_DEPTH: usize = 120;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Literal {
    /// With the slips that models make: real line breaks and unknown escapes in strings, and
    /// commas before brackets.
    Json,
    /// JSON, and also bare keys, its own quotation mark and `None`.
    Gemma,
    /// JSON, and also single quotes, `True`, `False` and `None`.
    Python,
}

impl Literal {
    /// The entries of an object, into one that `writer` has opened and is left to close.
    pub async fn entries(
        self,
        cursor: &mut Cursor,
        writer: &mut Writer,
        schema: &Schema<'_>,
        depth: usize,
    ) -> Option<()> {
        cursor.expect("{").await?;
        while !cursor.eat("}").await {
            let key = self.key(cursor).await?;
            writer.key(&key);
            self.value(cursor, writer, &schema.field(&key), depth).await?;
            separator(cursor, "}").await?;
        }
        Some(())
    }

    /// A key and its colon.
    pub async fn key(self, cursor: &mut Cursor) -> Option<String> {
        let key = if self.sees_string(cursor).await {
            self.whole(cursor).await?.as_str()?.to_owned()
        } else if self == Self::Gemma {
            cursor.word(|it| matches!(it, ':' | '}')).await?
        } else {
            return None;
        };
        cursor.expect(":").await?;
        Some(key)
    }

    /// A value as it stands, with nothing released.
    pub async fn whole(self, cursor: &mut Cursor) -> Option<Value> {
        self.whole_at(cursor, 0).await
    }

    async fn whole_at(self, cursor: &mut Cursor, depth: usize) -> Option<Value> {
        let mut writer = Writer::default();
        self.value(cursor, &mut writer, &Schema::any(), depth).await?;
        writer.into_value()
    }

    /// Boxed, since it recurses.
    pub fn value<'a>(
        self,
        cursor: &'a mut Cursor,
        writer: &'a mut Writer,
        schema: &'a Schema<'_>,
        depth: usize,
    ) -> Pin<Box<dyn Future<Output = Option<()>> + Send + Sync + 'a>> {
        Box::pin(async move {
            let first = cursor.peek().await.filter(|_| depth < MAX_DEPTH)?;
            let kind = match first {
                '{' => "object",
                '[' => "array",
                _ if self.sees_string(cursor).await => "string",
                _ => {
                    writer.value(&schema.coerce(self.scalar(cursor).await?, depth));
                    return Some(());
                }
            };
            if !schema.may_be(kind) {
                writer.value(&schema.coerce(self.whole_at(cursor, depth).await?, depth));
                return Some(());
            }
            match first {
                '{' => {
                    writer.open('{', '}');
                    self.entries(cursor, writer, schema, depth + 1).await?;
                }
                '[' => {
                    writer.open('[', ']');
                    self.items(cursor, writer, &schema.items(), depth + 1).await?;
                }
                _ => {
                    writer.open('"', '"');
                    string(cursor, writer).await?;
                }
            }
            writer.close();
            Some(())
        })
    }

    async fn items(
        self,
        cursor: &mut Cursor,
        writer: &mut Writer,
        schema: &Schema<'_>,
        depth: usize,
    ) -> Option<()> {
        cursor.expect("[").await?;
        while !cursor.eat("]").await {
            writer.item();
            self.value(cursor, writer, schema, depth).await?;
            separator(cursor, "]").await?;
        }
        Some(())
    }

    async fn sees_string(self, cursor: &mut Cursor) -> bool {
        let own_quote = match self {
            Self::Json => "\"",
            Self::Gemma => GEMMA_QUOTE,
            Self::Python => "'",
        };
        cursor.sees("\"").await || cursor.sees(own_quote).await
    }

    async fn scalar(self, cursor: &mut Cursor) -> Option<Value> {
        let word = cursor.word(|it| !it.is_ascii_alphanumeric() && !"+-.".contains(it)).await?;
        match (self, word.as_str()) {
            // Gemma's template writes null as Python does, and the model follows it.
            (Self::Gemma | Self::Python, "None") => Some(Value::Null),
            (Self::Python, "True" | "False") => Some((word == "True").into()),
            _ => serde_json::from_str(&word).ok(),
        }
    }
}

/// The comma after an item, unless `closer` comes next.
pub async fn separator(cursor: &mut Cursor, closer: &str) -> Option<()> {
    (cursor.sees(closer).await || cursor.eat(",").await).then_some(())
}

/// From its opening quote.
async fn string(cursor: &mut Cursor, writer: &mut Writer) -> Option<()> {
    if cursor.eat(GEMMA_QUOTE).await {
        while !cursor.eat_here(GEMMA_QUOTE).await {
            writer.character(cursor.next().await?);
        }
        return Some(());
    }
    cursor.skip_space().await;
    let quote = cursor.next().await?;
    loop {
        match cursor.next().await? {
            character if character == quote => return Some(()),
            '\\' => escape(cursor, writer).await?,
            character => writer.character(character),
        }
    }
}

/// After its backslash.
pub async fn escape(cursor: &mut Cursor, writer: &mut Writer) -> Option<()> {
    let character = match cursor.next().await? {
        'u' => {
            let mut units = vec![code_unit(cursor).await?];
            let is_high_surrogate = (0xd800..0xdc00).contains(&units[0]);
            if is_high_surrogate && cursor.eat_here("\\u").await {
                units.push(code_unit(cursor).await?);
            }
            char::decode_utf16(units).next()?.ok()?
        }
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        itself @ ('"' | '\'' | '\\' | '/') => itself,
        // As in Python, `\d` keeps its backslash.
        unknown => {
            writer.character('\\');
            unknown
        }
    };
    writer.character(character);
    Some(())
}

async fn code_unit(cursor: &mut Cursor) -> Option<u16> {
    let mut unit = 0;
    for _ in 0..4 {
        unit = unit * 16 + cursor.next().await?.to_digit(16)? as u16;
    }
    Some(unit)
}
