use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::{DynamicImage, ImageFormat, Rgb, RgbImage};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use crate::{Family, ImageSpan, Images, Picture, Pixels, Processor, Segment, Size, Span};

const FORMATS: [ImageFormat; 4] =
    [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

fn file(format: ImageFormat) -> Vec<u8> {
    let image = RgbImage::from_fn(24, 16, |x, y| Rgb([10 * x as u8, 15 * y as u8, 77]));
    let mut bytes = Cursor::new(Vec::new());
    DynamicImage::from(image).write_to(&mut bytes, format).unwrap();
    bytes.into_inner()
}

fn processor(family: Family) -> Processor {
    let config = json!({
        "vision_config": {"patch_size": 2, "image_size": 8},
        "image_token_id": 1, "boi_token_id": 2, "eoi_token_id": 3,
    });
    let settings =
        json!({"min_pixels": 64, "max_pixels": 900, "max_soft_tokens": 20, "in_patch_limit": 90});
    Processor::new(family, &config, &settings).unwrap()
}

#[test]
fn base64_may_be_wrapped_or_unpadded() {
    let bytes = file(ImageFormat::Png);
    let text = BASE64_STANDARD.encode(&bytes);
    let wrapped = format!("{}\r\n{}", &text[..20], text[20..].trim_end_matches('='));
    let picture = Picture::from_url(&format!("DATA:image/*;base64,{wrapped}")).unwrap();
    assert_eq!(picture.digest, Picture::new(bytes).unwrap().digest);
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    for format in FORMATS {
        let bytes = file(format);
        let processor = processor(Family::Qwen);
        assert_eq!(Picture::new(bytes.clone()).unwrap().prepare(&processor), Ok(()));
        let cut = Picture::new(bytes[..bytes.len() * 9 / 10 - 12].to_vec());
        assert!(cut.and_then(|picture| picture.prepare(&processor)).is_err(), "{format:?}");
    }
}

#[test]
fn a_new_file_is_decoded_once_and_a_known_one_only_on_demand() {
    let processor = processor(Family::Idefics3);
    let mut bytes = file(ImageFormat::Png);
    bytes.extend(b"no other test has this file");
    let first = Picture::new(bytes.clone()).unwrap();
    first.prepare(&processor).unwrap();
    let views = first.take_views().expect("they were kept");
    assert_eq!(first.take_views(), None);

    let again = Picture::new(bytes).unwrap();
    again.prepare(&processor).unwrap();
    assert_eq!(again.take_views(), None);
    assert_eq!(again.views(&processor), Ok(views));
}

#[test]
fn sizes_that_make_no_sense_are_refused() {
    let config = json!({"vision_config": {"patch_size": 0}, "image_token_id": 1});
    let error = Processor::new(Family::Qwen, &config, &Value::Null).unwrap_err();
    assert_eq!(error, "patch_size must be between 1 and 64, not 0");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(9),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_file_fails_its_check_or_has_the_size_that_it_claims(
        format in 0..FORMATS.len(),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = file(FORMATS[format]);
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        let small = |it: &Picture| it.size.width * it.size.height < 1 << 20;
        if let Some(picture) = Picture::new(bytes).ok().filter(small) {
            let length = picture.pixels().map(|pixels| pixels.values.len());
            let Size { width, height } = picture.size;
            let prepared = picture.prepare(&processor(Family::Kimi));
            prop_assert_eq!(length, prepared.map(|()| 3 * width * height));
        }
    }

    #[test]
    fn text_that_is_no_image_is_refused(url in "(data:[a-z/]{0,9}(;base64)?,)?\\PC{0,40}") {
        prop_assert!(Picture::from_url(&url).is_err());
    }

    #[test]
    fn views_fill_exactly_the_spans_that_the_prompt_has(
        family in prop::sample::select(
            &[Family::Gemma4, Family::Idefics3, Family::Kimi, Family::Qwen][..]
        ),
        width in prop_oneof![1..4usize, 1..150usize],
        height in prop_oneof![1..4usize, 1..150usize],
    ) {
        let (processor, size) = (processor(family), Size { width, height });
        let views = processor.views(Pixels { size, values: vec![9; 3 * width * height] }).unwrap();
        let cell = processor.patch * processor.merge;
        let found = views.iter().map(|Pixels { size, .. }| {
            Segment::View(Size { width: size.width / cell, height: size.height / cell })
        });
        let mut promised = processor.segments(size).unwrap();
        promised.retain(|segment| matches!(segment, Segment::View(_)));
        prop_assert_eq!(found.collect::<Vec<_>>(), promised);
        for view in &views {
            prop_assert!(!view.values.is_empty());
            prop_assert_eq!(processor.patches(view).len(), view.values.len());
        }
    }

    #[test]
    fn coordinates_do_not_depend_on_where_a_step_begins(
        views in prop::collection::vec((0..4usize, 1..5usize, 1..5usize), 1..4),
        first in 0..70usize,
    ) {
        let (mut images, mut end) = (Images::default(), 0);
        for (gap, rows, columns) in views {
            let span = Span { start: end + gap, rows, columns };
            images.views.push(ImageSpan { span, digest: [0; 32], view: 0 });
            end = span.end();
        }
        let (whole, part) = (images.layout(0..80), images.layout(first..first + 5));
        for position in first..first + 5 {
            prop_assert_eq!(part.coordinates(position), whole.coordinates(position));
            prop_assert_eq!(part.ahead(position), whole.ahead(position));
        }
    }
}
