//! Requests for pictures.

use exo_types::ModelTask;
use exo_types::generation::*;
use serde_json::{Value, json};

fn request(mut fields: Value) -> serde_json::Result<GenerationRequest> {
    fields.as_object_mut().unwrap().entry("prompt").or_insert("a fox".into());
    serde_json::from_value(json!({"model": "m", "prompt": {"image": fields}}))
}

#[test]
fn openais_spellings_are_read_and_a_request_survives_the_wire() {
    let plain = request(json!({"size": "auto", "quality": "standard"})).unwrap();
    assert_eq!(plain.prompt, Prompt::Image(ImagePrompt::new("a fox")));
    assert_eq!(plain.prompt.task(), ModelTask::TextToImage);

    let fields = json!({"size": "1536x1024", "quality": "hd", "images": ["data:,"], "guidance": 0});
    let edit = request(fields).unwrap();
    edit.validate().unwrap();
    assert_eq!(edit.prompt.task(), ModelTask::ImageToImage);
    let Prompt::Image(image) = &edit.prompt else { panic!("{edit:?}") };
    assert_eq!((image.size, image.quality), (Some(ImageSize::new(1536, 1024)), Quality::High));
    let line = serde_json::to_string(&edit).unwrap();
    assert_eq!(serde_json::from_str::<GenerationRequest>(&line).unwrap(), edit);

    for size in ["", "1024", "x", "-16x16", "99999999999x64", "1x2x3"] {
        let error = request(json!({"size": size})).unwrap_err().to_string();
        assert!(error.contains("WIDTHxHEIGHT"), "{error}");
    }
}

#[test]
fn a_field_out_of_range_is_named() {
    let large = format!("data:{}", "A".repeat(MAX_INPUT_IMAGE_BYTES / 2));
    let cases = [
        (json!({"prompt": " "}), "prompt", "empty"),
        (json!({"negative_prompt": "é".repeat(32_001)}), "negative_prompt", "32000"),
        (json!({"n": 0}), "n", "between 1 and 64"),
        (json!({"num_inference_steps": 101}), "num_inference_steps", "100"),
        (json!({"num_sync_steps": 0}), "num_sync_steps", "not 0"),
        (json!({"partial_images": 101}), "partial_images", "100"),
        (json!({"guidance": -0.5}), "guidance", "-0.5"),
        (json!({"output_compression": 101}), "output_compression", "100"),
        (json!({"size": "1920x1080"}), "size", "such as 1920x1072"),
        (json!({"size": "0x64"}), "size", "between 64 and 4096"),
        (json!({"size": "4096x2048"}), "size", "pixels"),
        (json!({"images": ["data:,", "fox.png"]}), "image", "image 1 is not"),
        (json!({"images": vec!["data:,"; 17]}), "image", "17 images"),
        (json!({"images": [large, large]}), "image", "48 MiB"),
    ];
    for (fields, param, cause) in cases {
        let error = request(fields).unwrap().validate().unwrap_err();
        assert_eq!(error.param.as_deref(), Some(param));
        assert!(error.message.contains(cause), "{error}");
    }
    request(json!({"size": "2048x2048", "prompt": "é".repeat(32_000)}))
        .unwrap()
        .validate()
        .unwrap();
}

#[test]
fn previews_are_spread_over_all_steps_but_the_last() {
    let previews = |partial_images, steps| {
        ImagePrompt { partial_images, ..ImagePrompt::default() }.preview_steps(steps)
    };
    assert_eq!(previews(3, 25), [1, 8, 16]);
    assert_eq!(previews(3, 4), [0, 1, 2]);
    for (wanted, steps) in (0..12).flat_map(|wanted| (1..12).map(move |steps| (wanted, steps))) {
        let chosen = previews(wanted, steps);
        assert_eq!(chosen.len() as u32, wanted.min(steps - 1));
        assert!(chosen.is_sorted_by(|a, b| a < b) && chosen.iter().all(|step| step + 1 < steps));
    }
}

#[test]
fn the_wrong_kind_of_model_says_what_it_is_for() {
    let refusal = |fields, made_for| request(fields).unwrap().prompt.not_for("m", made_for).message;
    assert_eq!(
        refusal(json!({}), ModelTask::TextGeneration),
        "m does not make images from text alone. It is a language model"
    );
    assert_eq!(
        refusal(json!({"images": ["data:,"]}), ModelTask::TextToImage),
        "m does not edit images. It is an image model, for /v1/images/generations"
    );
}

#[test]
fn a_picture_is_one_flat_event() {
    let wire = json!({
        "type": "image", "index": 1, "base64": "AA==", "format": "jpeg", "size": "80x96",
        "seed": u64::MAX, "steps": 4, "seconds": 1.5,
    });
    let event: GenerationEvent = serde_json::from_value(wire.clone()).unwrap();
    assert!(matches!(&event, GenerationEvent::Image(image) if image.size.height == 96));
    assert_eq!(serde_json::to_value(event).unwrap(), wire);
}
