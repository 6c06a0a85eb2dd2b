//! Tokenizes a chat that has images, and leaves a span for each of their views.

use exo_types::generation::GenerationError;
use exo_vision::{ImageSpan, Images, Picture, Processor, Segment, Span};
use tokenizers::Tokenizer;

use crate::encoder::{PromptEncoder, too_long};
use crate::files::ModelFiles;
use crate::prompt::Attachment;

pub(crate) struct ImageTokenizer {
    processor: Processor,
    pub(crate) placeholder: String,
}

impl ImageTokenizer {
    /// The error completes "… holds an image, but".
    pub(crate) fn load(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Self, String> {
        let processor = Processor::read(&files.dir, &files.config).map_err(|it| unusable(&it))?;
        let processor = processor.ok_or("this model takes only text")?;
        let placeholder = tokenizer.id_to_token(processor.placeholder);
        let placeholder =
            placeholder.ok_or_else(|| unusable("its tokenizer has no image token"))?;
        Ok(Self { processor, placeholder })
    }

    /// `texts` lie before, between and after the `attachments`.
    pub(crate) fn tokens(
        &self,
        encoder: &PromptEncoder<'_>,
        texts: &[String],
        attachments: &[Attachment],
    ) -> Result<(Vec<u32>, Images), GenerationError> {
        let mut images = Images { indivisible: self.processor.indivisible, ..Images::default() };
        // Text waits for the next special token, as it may merge with the text after it.
        let mut pending = texts[0].clone();
        let mut tokens = Vec::new();
        for (attachment, after) in attachments.iter().zip(&texts[1..]) {
            let picture = Picture::from_url(attachment.url).map_err(|it| attachment.refuse(it))?;
            let segments =
                self.processor.segments(picture.size).map_err(|it| attachment.refuse(it))?;
            let first = images.views.len();
            for segment in segments {
                if !matches!(segment, Segment::Text(_)) {
                    encoder.append(&std::mem::take(&mut pending), &mut tokens)?;
                }
                match segment {
                    Segment::Text(text) => pending += &text,
                    Segment::Token(id) => tokens.push(id),
                    Segment::View(grid) => {
                        let span = Span::new(tokens.len(), grid);
                        let view = images.views.len() - first;
                        images.views.push(ImageSpan { span, digest: picture.digest, view });
                        tokens.resize(span.end(), self.processor.filler);
                    }
                }
            }
            pending += after;
            images.pictures.push(picture);
        }
        encoder.append(&pending, &mut tokens)?;
        // Headers alone have told the length, so a prompt that is too long costs no decoding.
        if tokens.len() > encoder.max_tokens {
            return Err(too_long(&tokens.len().to_string(), encoder.max_tokens));
        }
        for (picture, attachment) in images.pictures.iter().zip(attachments) {
            picture.prepare(&self.processor).map_err(|fault| attachment.refuse(fault))?;
        }
        Ok((tokens, images))
    }
}

pub(crate) fn unusable(reason: &str) -> String {
    format!("this model's vision tower cannot be used: {reason}")
}
