//! Tokenizes a chat that has images, and leaves a span for each of their views.

use exo_types::generation::GenerationError;
use exo_vision::{ImageSpan, Images, Picture, Processor, Segment, Span};
use tokenizers::Tokenizer;

use crate::encoder::PromptEncoder;
use crate::files::ModelFiles;
use crate::prepare::check_length;
use crate::prompt::{Attachment, OMITTED_IMAGE};

pub(crate) struct ImageTokenizer {
    processor: Processor,
    pub(crate) placeholder: String,
}

pub(crate) enum Tokenized {
    Done(Vec<u32>, Images),
    /// The numbers of images that cannot be used, and that the chat can do without.
    Unusable(Vec<usize>),
}

impl ImageTokenizer {
    /// The error completes "… holds an image, but".
    pub(crate) fn load(files: &ModelFiles, tokenizer: &Tokenizer) -> Result<Self, String> {
        let processor = Processor::read(&files.dir, &files.config).map_err(|it| unusable(&it))?;
        let processor = processor.ok_or(if files.config["vision_config"].is_object() {
            "exo does not support this model's vision tower, so it takes only text"
        } else {
            "this model takes only text"
        })?;
        let placeholder = tokenizer.id_to_token(processor.placeholder);
        let placeholder =
            placeholder.ok_or_else(|| unusable("its tokenizer has no image token"))?;
        Ok(Self { processor, placeholder })
    }

    /// Earlier turns' tokens, with a mention for each image, since its pixels are not among them.
    pub(crate) fn without_images(
        &self,
        encoder: &PromptEncoder<'_>,
        context: &[u32],
    ) -> Result<Vec<u32>, GenerationError> {
        let mut mention = Vec::new();
        encoder.append(OMITTED_IMAGE, &mut mention)?;
        let is_filler = |id: &u32| *id == self.processor.filler;
        let runs = context.chunk_by(|left, right| is_filler(left) == is_filler(right));
        Ok(runs.flat_map(|run| if is_filler(&run[0]) { &mention } else { run }).copied().collect())
    }

    /// Continues `tokens`. `texts` lie before, between and after the `attachments`.
    pub(crate) fn tokens(
        &self,
        encoder: &PromptEncoder<'_>,
        mut tokens: Vec<u32>,
        texts: &[String],
        attachments: &[Attachment],
    ) -> Result<Tokenized, GenerationError> {
        let mut unusable = Vec::new();
        let mut opened = Vec::new();
        for attachment in attachments {
            let picture = Picture::from_url(attachment.url);
            match picture.and_then(|it| Ok((self.processor.segments(it.size)?, it))) {
                Ok(picture) => opened.push(picture),
                Err(fault) if attachment.is_required => return Err(attachment.refuse(fault)),
                Err(_) => unusable.push(attachment.number),
            }
        }
        if !unusable.is_empty() {
            return Ok(Tokenized::Unusable(unusable));
        }
        let mut images = Images { indivisible: self.processor.indivisible, ..Images::default() };
        // Text waits for the next special token, as it may merge with the text after it.
        let mut pending = texts[0].clone();
        for ((segments, picture), after) in opened.into_iter().zip(&texts[1..]) {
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
        check_length(&tokens, encoder.max_tokens)?;
        for (picture, attachment) in images.pictures.iter().zip(attachments) {
            match picture.prepare(&self.processor) {
                Ok(()) => {}
                Err(fault) if attachment.is_required => return Err(attachment.refuse(fault)),
                Err(_) => unusable.push(attachment.number),
            }
        }
        if !unusable.is_empty() {
            return Ok(Tokenized::Unusable(unusable));
        }
        Ok(Tokenized::Done(tokens, images))
    }
}

pub(crate) fn unusable(reason: &str) -> String {
    format!("this model's vision tower cannot be used: {reason}")
}
