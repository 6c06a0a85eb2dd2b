//! What each rank reserves for each kind of cache.

use super::*;

const SCRATCH: u64 = 128 * MIB;

fn with_layers(change: impl Fn(usize, &mut LayerProfile)) -> Arc<ModelCard> {
    let mut profile = profile();
    for (index, layer) in profile.layers.iter_mut().enumerate() {
        change(index, layer);
    }
    card(profile)
}

fn place_on_four(card: Arc<ModelCard>, sharding: Sharding) -> Placement {
    let command = PlaceInstance { min_nodes: 4, sharding, ..PlaceInstance::new(card) };
    place(&mesh(&[4; 4]), &Request::new(command, "new".into(), 0))
}

/// Of the first rank, for 8192 tokens. Each rank has 2 GiB of weights.
fn reserved_cache(placement: &Placement) -> u64 {
    placement.memory_by_node[&node(0)] - 2 * GIB - SCRATCH
}

#[test]
fn every_tensor_rank_keeps_all_of_a_replicated_cache() {
    let sharded = place_on_four(card(profile()), Sharding::Tensor);
    assert_eq!((reserved_cache(&sharded), sharded.context_tokens), (GIB / 4, 61_440));

    let latent = with_layers(|_, layer| layer.is_cache_replicated = true);
    let replicated = place_on_four(Arc::clone(&latent), Sharding::Tensor);
    assert_eq!((reserved_cache(&replicated), replicated.context_tokens), (GIB, 15_360));
    assert_eq!(reserved_cache(&place_on_four(latent, Sharding::Pipeline)), GIB / 4);

    let mixed = with_layers(|index, layer| layer.is_cache_replicated = index < 16);
    assert_eq!(reserved_cache(&place_on_four(mixed, Sharding::Tensor)), GIB / 2 + GIB / 8);
    let indexed = with_layers(|_, layer| layer.replicated_bytes_per_token = 2048);
    assert_eq!(reserved_cache(&place_on_four(indexed, Sharding::Tensor)), GIB / 2 + GIB / 8);
}

#[test]
fn every_tensor_rank_keeps_all_of_the_replicated_weights() {
    let mamba = with_layers(|_, layer| layer.replicated_bytes = 32 * MIB);
    let reserved = |sharding| place_on_four(Arc::clone(&mamba), sharding).memory_by_node[&node(0)];
    assert_eq!(reserved(Sharding::Tensor), GIB + 7 * GIB / 4 + GIB / 4 + SCRATCH);
    assert_eq!(reserved(Sharding::Pipeline), 2 * GIB + GIB / 4 + SCRATCH);
}

#[test]
fn a_profile_from_an_earlier_release_still_replicates_a_latent_cache_or_a_single_kv_head() {
    let stored = r#"{"bytes": 268435456, "active_bytes": 268435456, "kv_bytes_per_token": 4096}"#;
    let layers = vec![serde_json::from_str(stored).unwrap(); 32];
    let mut card = card(ModelProfile { layers, ..profile() });
    assert_eq!(reserved_cache(&place_on_four(Arc::clone(&card), Sharding::Tensor)), GIB / 4);
    let latent = ModelCard { base_model: "DeepSeek V3.1".into(), ..ModelCard::clone(&card) };
    assert_eq!(reserved_cache(&place_on_four(latent.into(), Sharding::Tensor)), GIB);
    Arc::make_mut(&mut card).num_key_value_heads = Some(1);
    assert_eq!(reserved_cache(&place_on_four(card, Sharding::Tensor)), GIB);
}

#[test]
fn a_latent_model_without_a_profile_is_known_by_its_card() {
    let card = ModelCard {
        profile: None,
        base_model: "Kimi K2".into(),
        num_key_value_heads: Some(64),
        ..ModelCard::clone(&card(profile()))
    };
    assert_eq!(reserved_cache(&place_on_four(card.into(), Sharding::Tensor)), 32 * 1408 * 8192);
}

#[test]
fn a_recurrent_state_is_reserved_but_is_no_weight() {
    let recurrent = with_layers(|_, layer| {
        layer.kv_bytes_per_token = 0;
        layer.fixed_cache_bytes = 8 * MIB;
    });
    for sharding in [Sharding::Pipeline, Sharding::Tensor] {
        assert_eq!(reserved_cache(&place_on_four(Arc::clone(&recurrent), sharding)), 64 * MIB);
    }
    let previews = Placer::new(&mesh(&[16])).previews(&recurrent, &[].into(), 0);
    assert_eq!(previews[0].memory_delta_by_node, Some([(node(0), 8 * GIB)].into()));

    let request = Request::new(PlaceInstance::new(recurrent), "new".into(), 0);
    let least = 8 * GIB + 256 * MIB + 64 * MIB;
    assert_eq!(outcome(&nodes([least]), &request), "n0:0..32");
    assert!(outcome(&nodes([least - 1]), &request).starts_with("Memory"));
}

#[test]
fn a_window_beside_a_growing_cache_fills_with_the_context() {
    let cache = |layer: serde_json::Value, context| {
        let layers = vec![serde_json::from_value(layer).unwrap()];
        let model = Model::new(&card(ModelProfile { layers, ..profile() })).unwrap();
        model.cache(&model.whole(), context)
    };
    let both = serde_json::json!({
        "kv_bytes_per_token": 8, "windowed_bytes_per_token": 1000, "window": 500,
    });
    assert_eq!(cache(both.clone(), 256), 256 * 1008);
    assert_eq!(cache(both, 10_000), 500 * 1000 + 10_000 * 8);
    // As earlier releases stored a sliding layer.
    let sliding = serde_json::json!({"kv_bytes_per_token": 1000, "window": 500});
    assert_eq!(cache(sliding, 10_000), 500 * 1000);
}
