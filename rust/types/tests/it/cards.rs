use std::sync::Arc;

use exo_types::{ModelCard, ModelProfile};

fn card(extra: &str) -> ModelCard {
    let required = r#"
        model_id = "a/b"
        n_layers = 3
        hidden_size = 64
        supports_tensor = true
        tasks = ["TextGeneration"]
        backends = ["MlxCpu"]
        storage_size.in_bytes = 1000
    "#;
    toml::from_str(&format!("{required}\n{extra}")).unwrap()
}

#[test]
fn one_sampling_table_applies_and_none_is_merged() {
    let card =
        card("[sampling_defaults]\ntemperature = 1\ntop_k = 20\nnon_thinking.temperature = 0.5");
    let picked = |thinking| {
        let table = card.sampling_table(thinking);
        (table.temperature, table.top_k)
    };
    assert_eq!(picked(None), (Some(1.0), Some(20)));
    assert_eq!(picked(Some(true)), (Some(1.0), Some(20)));
    assert_eq!(picked(Some(false)), (Some(0.5), None));
}

#[test]
fn an_estimate_accounts_for_every_byte() {
    let profile = card("").profile_or_estimate();
    assert_eq!(profile.layers.iter().map(|layer| layer.bytes).collect::<Vec<_>>(), [334, 333, 333]);
    assert_eq!(profile.layers[0].kv_bytes_per_token, 64 * 4);
}

#[test]
fn impossible_figures_are_named() {
    let good = card("");
    let with = |profile| ModelCard { profile: Some(Arc::new(profile)), ..good.clone() };
    let profile = || ModelProfile::estimate(&good);
    let image = exo_types::ImageProfile { kept_kv_bytes: u64::MAX, ..Default::default() };
    let cases = [
        (ModelCard { n_layers: 0, ..good.clone() }, "n_layers"),
        (ModelCard { n_layers: usize::MAX, ..good.clone() }, "n_layers"),
        (ModelCard { hidden_size: 0, ..good.clone() }, "hidden_size"),
        (ModelCard { num_key_value_heads: Some(0), ..good.clone() }, "num_key_value_heads"),
        (ModelCard { storage_size: u64::MAX.into(), ..good.clone() }, "storage_size"),
        (with(ModelProfile::default()), "0 layers"),
        (with(ModelProfile { cuts: Some(vec![2, 1]), ..profile() }), "cuts"),
        (with(ModelProfile { cuts: Some(vec![3]), ..profile() }), "cuts"),
        (with(ModelProfile { head_bytes: u64::MAX, ..profile() }), "sizes"),
        (with(ModelProfile { image: Some(image), ..profile() }), "sizes"),
        (with(ModelProfile { tied_bytes: 1, ..profile() }), "tied"),
    ];
    for (card, cause) in cases {
        let message = card.validate().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
