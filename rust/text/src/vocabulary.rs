//! The bytes that each token stands for, tabulated once so that decoding is a look-up.

use serde_json::Value;
use tokenizers::Tokenizer;

/// Far above any published vocabulary; bounds the table when a file has a wild id.
pub const MAX_TOKEN_ID: u32 = 1 << 24;

#[derive(Debug)]
pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `id` is `bytes[offsets[id]..offsets[id + 1]]`.
    offsets: Vec<usize>,
    /// SentencePiece puts a space before the first word, which is no part of the text.
    pub strips_leading_space: bool,
}

impl Vocabulary {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self, String> {
        let mut spelling = Spelling::default();
        spelling.add(&serde_json::to_value(tokenizer.get_decoder()).map_err(|e| e.to_string())?)?;
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let learned = tokenizer.get_vocab(false);
        let last = learned.values().chain(added.keys()).max().ok_or("there are no tokens")?;
        if *last > MAX_TOKEN_ID {
            return Err(format!("token id {last} is past the limit of {MAX_TOKEN_ID}"));
        }
        let mut names = vec![None; *last as usize + 1];
        for (name, &id) in &learned {
            names[id as usize] = Some((name, false));
        }
        for (&id, token) in added {
            names[id as usize] = Some((&token.content, true));
        }
        let mut bytes = Vec::new();
        let mut offsets = vec![0];
        for name in names {
            if let Some((name, is_added)) = name {
                spelling.write(name, is_added, &mut bytes);
            }
            offsets.push(bytes.len());
        }
        Ok(Self { bytes, offsets, strips_leading_space: spelling.strips_leading_space })
    }

    pub fn size(&self) -> usize {
        self.offsets.len() - 1
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.offsets.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }
}

/// How token names spell bytes, as the tokenizer's decoder describes it.
#[derive(Default)]
struct Spelling {
    byte_level: bool,
    byte_fallback: bool,
    space_separated: bool,
    replacements: Vec<(String, String)>,
    strips_leading_space: bool,
}

impl Spelling {
    fn add(&mut self, decoder: &Value) -> Result<(), String> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        match decoder["type"].as_str() {
            None => {
                self.space_separated = true;
                self.strips_leading_space = true;
            }
            Some("Sequence") => {
                for step in decoder["decoders"].as_array().into_iter().flatten() {
                    self.add(step)?;
                }
            }
            Some("ByteLevel") => self.byte_level = true,
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Fuse") => {}
            Some("Strip") => self.strips_leading_space |= decoder["start"] != 0,
            Some("Metaspace") => {
                self.replacements.push((text(&decoder["replacement"]), " ".into()));
                self.strips_leading_space |= decoder["prepend_scheme"] != "never";
            }
            Some("Replace") if decoder["pattern"]["String"].is_string() => {
                let pattern = text(&decoder["pattern"]["String"]);
                self.replacements.push((pattern, text(&decoder["content"])));
            }
            Some(other) => return Err(format!("its {other} decoder is not supported")),
        }
        Ok(())
    }

    fn write(&self, name: &str, is_added: bool, bytes: &mut Vec<u8>) {
        if self.byte_level && !is_added && name.chars().all(|c| byte_of_char(c).is_some()) {
            return bytes.extend(name.chars().filter_map(byte_of_char));
        }
        if let Some(byte) = fallback_byte(name).filter(|_| self.byte_fallback) {
            return bytes.push(byte);
        }
        if self.space_separated {
            bytes.push(b' ');
        }
        let replace = |text: String, (from, to): &(String, String)| text.replace(from, to);
        bytes.extend(self.replacements.iter().fold(name.to_owned(), replace).bytes());
    }
}

fn fallback_byte(name: &str) -> Option<u8> {
    u8::from_str_radix(name.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

/// Byte-level vocabularies write a printable Latin-1 byte as itself, and the 68 others, in
/// order, as the characters from U+0100.
pub fn char_of_byte(byte: u8) -> char {
    let position = match byte {
        0x00..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 33,
        0xad => 67,
        _ => return byte.into(),
    };
    char::from_u32(0x100 + u32::from(position)).expect("below the surrogates")
}

fn byte_of_char(character: char) -> Option<u8> {
    let byte = match u32::from(character) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    Some(byte as u8)
}
