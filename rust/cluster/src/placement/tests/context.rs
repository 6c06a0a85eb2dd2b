//! A `context_length` that a user chose.

use super::*;

fn limited(tokens: u32) -> Request {
    let card = card(profile()).with_context_limit(Some(tokens)).unwrap();
    Request::new(PlaceInstance::new(card), "new".into(), 7)
}

#[test]
fn a_limit_bounds_the_context_and_the_reservation() {
    // Beside the weights: 128 MiB of scratch, and 128 KiB for each token.
    for (limit, cache) in [(1, 64), (512, 64), (1000, 128), (8192, 1024), (100_000, 1024)] {
        let placed = place(&mesh(&[64]), &limited(limit));
        assert_eq!(placed.context_tokens, limit);
        assert_eq!(placed.memory_by_node[&node(0)], 8 * GIB + (128 + cache) * MIB, "{limit}");
    }
}

#[test]
fn a_limit_leaves_room_for_a_model_that_did_not_fit() {
    let second = Request { instance_id: "second".into(), ..request(profile(), 1) };
    for (first, fits) in [(request(profile(), 1), false), (limited(1024), true)] {
        let mut state = mesh(&[17]);
        let instance = place(&state, &first).instance;
        create(&mut state, &instance);
        assert_eq!(Placer::new(&state).place(&second).is_ok(), fits);
    }
}

#[test]
fn the_length_that_a_card_states_cuts_no_checkpoint() {
    let stated = ModelCard { context_length: 32_768, ..ModelCard::clone(&card(profile())) };
    assert_eq!(stated.context(), Some(131_072));
    let request = Request::new(PlaceInstance::new(stated.into()), "new".into(), 7);
    assert_eq!(place(&mesh(&[64]), &request).context_tokens, 131_072);
}

#[test]
fn a_limit_is_from_one_token_to_the_checkpoints() {
    let is_taken = |tokens| card(profile()).with_context_limit(Some(tokens)).is_ok();
    assert_eq!([0, 1, 131_072, 131_073].map(is_taken), [false, true, true, false]);
}
