//! MiniMax M3's calls. An argument is an element with the parameter's name, and holds text, an
//! element for each field, or an `item` for each entry. Nothing is escaped, since every tag comes
//! after a special token.

use std::pin::Pin;

use serde_json::{Value, json};

use super::cursor::Cursor;
use super::parser::Parser;
use super::schema::Schema;
use super::tagged::{sees_json, unquoted};
use super::values::{Literal, MAX_DEPTH};
use super::writer::Writer;

pub(super) const NAMESPACE: &str = "]<]minimax[>[";
const OPEN: &str = "]<]minimax[>[<";
const CLOSE: &str = "]<]minimax[>[</";
const INVOKE: &str = "]<]minimax[>[<invoke name=";
const ITEM: &str = "]<]minimax[>[<item>";

impl Parser<'_> {
    pub(super) async fn elements(&mut self) -> Option<()> {
        loop {
            self.cursor.expect(INVOKE).await?;
            let name = self.cursor.until(">").await?;
            self.begin(None, unquoted(&name))?;
            let call = self.call.as_mut()?;
            fields(&mut self.cursor, &mut call.writer, &call.schema, 0).await?;
            self.cursor.expect(&closing("invoke")).await?;
            if !self.cursor.sees(INVOKE).await {
                return Some(());
            }
            self.complete();
        }
    }
}

fn closing(name: &str) -> String {
    format!("{CLOSE}{name}>")
}

async fn sees_element(cursor: &mut Cursor) -> bool {
    cursor.sees(OPEN).await && !cursor.sees(CLOSE).await
}

/// The entries of an object that `writer` has opened.
async fn fields(
    cursor: &mut Cursor,
    writer: &mut Writer,
    schema: &Schema<'_>,
    depth: usize,
) -> Option<()> {
    while sees_element(cursor).await {
        cursor.expect(OPEN).await?;
        let key = cursor.until(">").await?;
        writer.key(&key);
        content(cursor, writer, &schema.field(&key), &closing(&key), depth).await?;
    }
    Some(())
}

/// What an element holds, and the tag that is its `end`. Boxed, since it recurses.
fn content<'a>(
    cursor: &'a mut Cursor,
    writer: &'a mut Writer,
    schema: &'a Schema<'_>,
    end: &'a str,
    depth: usize,
) -> Pin<Box<dyn Future<Output = Option<()>> + Send + Sync + 'a>> {
    Box::pin(async move {
        (depth < MAX_DEPTH).then_some(())?;
        if !sees_element(cursor).await {
            return text(cursor, writer, schema, end, depth).await;
        }
        if schema.may_be("array") && cursor.sees(ITEM).await {
            writer.open('[', ']');
            while cursor.eat(ITEM).await {
                writer.item();
                content(cursor, writer, &schema.items(), &closing("item"), depth + 1).await?;
            }
        } else {
            writer.open('{', '}');
            fields(cursor, writer, schema, depth + 1).await?;
        }
        writer.close();
        cursor.expect(end).await
    })
}

/// A string or a scalar. A list or an object may be JSON too, as a grammar makes it.
async fn text(
    cursor: &mut Cursor,
    writer: &mut Writer,
    schema: &Schema<'_>,
    end: &str,
    depth: usize,
) -> Option<()> {
    if schema.may_be("string") && !sees_json(cursor, schema, end).await {
        writer.open('"', '"');
        while !cursor.eat_here(end).await {
            writer.character(cursor.next().await?);
        }
        writer.close();
        return Some(());
    }
    let is_nested = match cursor.peek().await? {
        '{' => schema.may_be("object"),
        '[' => schema.may_be("array"),
        _ => false,
    };
    if is_nested {
        Literal::Json.value(cursor, writer, schema, depth).await?;
        return cursor.expect(end).await;
    }
    let mut text = String::new();
    while !cursor.eat_here(end).await {
        text.push(cursor.next().await?);
    }
    // All three of these are written as nothing.
    let empty = [("array", json!([])), ("object", json!({})), ("null", Value::Null)];
    let empty = empty.into_iter().find(|(kind, _)| text.trim().is_empty() && schema.may_be(kind));
    writer.value(&match empty {
        Some((_, value)) => value,
        None => schema.coerce(schema.read(text), 0),
    });
    Some(())
}
