//! The formats that put each argument between tags. They look like XML, but nothing is escaped.

use super::cursor::Cursor;
use super::{Argument, RawCall};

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

impl Tags {
    pub(super) fn calls(&self, cursor: &mut Cursor) -> Option<Vec<RawCall>> {
        let mut calls = Vec::new();
        while cursor.eat(self.call[0]) {
            let name = unquoted(cursor.until(">")?);
            let mut arguments = Vec::new();
            while cursor.eat(self.parameter[0]) {
                arguments.push(self.argument(cursor)?);
            }
            cursor.expect(self.call[1])?;
            calls.push(RawCall { id: None, name, arguments });
        }
        Some(calls)
    }

    fn argument(&self, cursor: &mut Cursor) -> Option<(String, Argument)> {
        let tag = cursor.until(">")?;
        let mut text =
            cursor.until_before(self.parameter[1], &[self.parameter[0], self.call[1]])?;
        if self.padded {
            text = text.strip_prefix('\n').unwrap_or(text);
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        // DSML says whether the value is a string or JSON.
        let (key, is_string) = tag.rsplit_once(" string=").unwrap_or((tag, ""));
        let value = match unquoted(is_string).as_str() {
            "true" => Some(text.into()),
            "false" => serde_json::from_str(text).ok(),
            _ => None,
        };
        Some((unquoted(key), value.map_or_else(|| Argument::Untyped(text.into()), Argument::Typed)))
    }
}

fn unquoted(text: &str) -> String {
    text.trim().trim_matches(['"', '\'']).to_owned()
}

/// `NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>…`
pub(super) fn glm(cursor: &mut Cursor) -> Option<RawCall> {
    let name = cursor.word(&['<']).to_owned();
    let mut arguments = Vec::new();
    while cursor.eat("<arg_key>") {
        let key = cursor.until("</arg_key>")?.trim();
        cursor.expect("<arg_value>")?;
        let text = cursor.until_before("</arg_value>", &["<arg_key>", "</tool_call>"])?;
        arguments.push((key.to_owned(), Argument::Untyped(text.to_owned())));
    }
    Some(RawCall { id: None, name, arguments })
}
