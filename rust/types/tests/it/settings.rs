use exo_types::generation::{Chat, GenerationRequest, Prompt};
use exo_types::sampling::SamplingTable;
use exo_types::settings::{ModelSettings, SettingsTable, alias_key, check_alias, without_latest};
use exo_types::{ModelCard, ModelId, ModelTask};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const MODEL: &str = "acme/Tiny";

fn card() -> ModelCard {
    ModelCard { context_length: 4096, ..ModelCard::new(ModelId::new(MODEL).unwrap(), 1, 1, 1) }
}

fn entry(name: &str, fields: Value) -> ModelSettings {
    let mut entry = json!({"name": name, "model": MODEL, "sampling": {}});
    entry.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    serde_json::from_value(entry).unwrap()
}

#[test]
fn the_request_comes_first_then_the_alias_the_model_and_the_card() {
    let of_alias = json!({"sampling": {"temperature": 0.2, "top_p": 0.2}});
    let of_model = json!({"sampling": {"temperature": 0.3, "top_p": 0.3, "min_p": 0.3}});
    let table = SettingsTable::from_iter([entry("mario", of_alias), entry(MODEL, of_model)]);
    let suggesting = |value| {
        let (temperature, top_p, min_p, presence_penalty) = (value, value, value, value);
        Some(SamplingTable { temperature, top_p, min_p, presence_penalty, ..Default::default() })
    };
    let mut card = card();
    card.sampling_defaults.presence_penalty = Some(0.4);
    card.sampling_defaults.thinking = suggesting(Some(0.5));
    card.sampling_defaults.non_thinking = suggesting(Some(0.6));

    for (enable_thinking, of_card) in [(None, 0.4), (Some(true), 0.5), (Some(false), 0.6)] {
        let chat = Chat { enable_thinking, ..Chat::default() };
        let mut request = GenerationRequest::new("Mario:latest", Prompt::Chat(chat));
        request.sampling.temperature = Some(0.1);
        table.effective(&request.model, &card.model_id).apply_to(&mut request);
        request.normalize(Some(&card));
        let got = request.sampling;
        let got = [got.temperature, got.top_p, got.min_p, got.presence_penalty];
        assert_eq!(got, [0.1, 0.2, 0.3, of_card].map(Some));
    }
}

#[test]
fn a_card_that_has_been_shortened_can_be_lengthened_again() {
    for own in [4096, 0] {
        let original = ModelCard { context_length: own, ..card() };
        let mut card = original.clone();
        for length in [512, 2048, 64] {
            let settings = entry(MODEL, json!({"context_length": length}));
            assert_eq!(settings.validate(&card), Ok(()));
            SettingsTable::from_iter([settings]).bound_context(&mut card);
            assert_eq!((card.context(), card.context_length), (Some(length), own));
        }
        let mut card = original.clone();
        SettingsTable::default().bound_context(&mut card);
        assert_eq!(card, original);
    }
}

#[test]
fn a_setting_that_would_do_nothing_is_refused() {
    for (task, fields, param) in [
        (ModelTask::TextEmbedding, json!({"system": "Hi"}), "system"),
        (ModelTask::TextRanking, json!({"sampling": {"top_k": 1}}), "sampling"),
        (ModelTask::TextToImage, json!({"context_length": 64}), "context_length"),
    ] {
        let card = ModelCard { tasks: vec![task], ..card() };
        assert_eq!(entry(MODEL, fields).validate(&card).unwrap_err().param.unwrap(), param);
        assert_eq!(entry("other", json!({})).validate(&card), Ok(()));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_spelling_of_a_name_has_one_key(name in "([aB:/*é.]|:latest|:LATEST){0,8}") {
        let key = alias_key(&name);
        prop_assert_eq!(&alias_key(&format!("{}:latest", name.to_ascii_uppercase())), &key);
        prop_assert_eq!(&alias_key(&key), &key);
        if check_alias(without_latest(&name)).is_ok() {
            prop_assert!(key.starts_with(['a', 'b']) && !key.contains(['/', '*', 'é']));
        }
    }
}
