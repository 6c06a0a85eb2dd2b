//! Calls that are written as Python's: `[find(code="x", exact=True), now()]`.

use super::cursor::Cursor;
use super::parser::Parser;
use super::values::{Literal, escape, separator};

impl Parser<'_> {
    /// A list of calls. A model whose prompt asks for JSON writes objects instead.
    pub(super) async fn pythonic(&mut self) -> Option<()> {
        let start = self.cursor.position();
        let is_list = self.cursor.eat("[").await;
        if self.cursor.sees("{").await {
            self.cursor.rewind(start);
            return self.objects().await;
        }
        is_list.then_some(())?;
        loop {
            let name = self.cursor.word(|it| matches!(it, '(' | ']' | '\n')).await?;
            self.begin(None, &name)?;
            self.cursor.expect("(").await?;
            while !self.cursor.eat(")").await {
                self.keyword_argument().await?;
                separator(&mut self.cursor, ")").await?;
            }
            separator(&mut self.cursor, "]").await?;
            if self.cursor.eat("]").await {
                return Some(());
            }
            self.complete();
        }
    }

    /// Either notation, with or without markers. The first template puts both before the calls.
    pub(super) async fn llama4(&mut self) -> Option<()> {
        self.cursor.eat("<|python_end|>").await;
        self.pythonic().await
    }

    async fn keyword_argument(&mut self) -> Option<()> {
        let (cursor, call) = (&mut self.cursor, self.call.as_mut()?);
        let key = cursor.word(|it| "=()\"'".contains(it)).await.filter(|key| !key.is_empty())?;
        cursor.expect("=").await?;
        let (writer, schema) = (&mut call.writer, call.schema.field(&key));
        writer.key(&key);
        if !schema.may_be("string") || !cursor.eat("'").await {
            return Literal::Python.value(cursor, writer, &schema, 0).await;
        }
        // LFM2.5's template escapes nothing between these quotes, and so its model may not.
        writer.open('"', '"');
        loop {
            match cursor.next().await? {
                '\'' if sees_argument_end(cursor).await => break,
                '\\' => escape(cursor, writer).await?,
                character => writer.character(character),
            }
        }
        writer.close();
        Some(())
    }
}

/// Whether what comes next is another argument, another call, or the end of the calls.
async fn sees_argument_end(cursor: &mut Cursor) -> bool {
    let start = cursor.position();
    let has_comma = cursor.eat(",").await;
    let is_end = if cursor.eat(")").await {
        let has_next = cursor.eat(",").await;
        if cursor.eat("]").await {
            cursor.is_done().await || cursor.sees("<|").await
        } else {
            has_next && sees_name_before(cursor, "(").await
        }
    } else {
        has_comma && sees_name_before(cursor, "=").await
    };
    cursor.rewind(start);
    is_end
}

async fn sees_name_before(cursor: &mut Cursor, marker: &str) -> bool {
    let name = cursor.word(|it| !it.is_alphanumeric() && !"_-.:/".contains(it)).await;
    name.is_some_and(|name| !name.is_empty()) && cursor.eat_here(marker).await
}
