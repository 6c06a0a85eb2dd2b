use std::path::{Component, Path};

use exo_types::{InstanceId, ModelId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn a_model_id_has_a_folder_and_a_name() {
    let id = ModelId::new("mlx-community/Llama-3.2-1B_x").unwrap();
    assert_eq!(id.folder_name(), "mlx-community--Llama-3.2-1B_x");
    assert_eq!(id.name(), "Llama-3.2-1B_x");
    assert_eq!(ModelId::new("gpt2").unwrap().name(), "gpt2");
}

#[test]
fn an_id_may_name_a_revision_and_a_subfolder() {
    let parts = |id: &ModelId| {
        let [revision, subfolder] = [id.revision(), id.subfolder()].map(Option::unwrap_or_default);
        [id.repo(), revision, subfolder, id.name(), &id.folder_name()].join(" ")
    };
    let of = |id| parts(&ModelId::new(id).unwrap());
    assert_eq!(of("a/b"), "a/b   b a--b");
    assert_eq!(of("a/b@v1.2"), "a/b v1.2  b@v1.2 a--b@v1.2");
    assert_eq!(of("b@main/mlx/4bit"), "b main mlx/4bit b@main/mlx/4bit b@main--mlx--4bit");
    let long = format!("a/b@main{}", "/c".repeat(80));
    for id in ["a/b@", "@v1", "a/b@v1/", "a/b@v1/../c", "a/b@v1@v2", "a/b/c@v1", &long] {
        assert!(ModelId::new(id).is_err(), "{id:?}");
    }
}

#[test]
fn an_id_may_end_in_a_tag() {
    let id = ModelId::new("a/b@v1/c:Q4_K_M").unwrap();
    assert_eq!((id.repo(), id.revision(), id.subfolder()), ("a/b", Some("v1"), Some("c")));
    assert_eq!((id.tag(), id.without_tag().as_str()), (Some("Q4_K_M"), "a/b@v1/c"));
    assert_eq!(id.folder_name(), "a--b@v1--c+Q4_K_M");
    assert_eq!(ModelId::from_folder_name(&id.folder_name()), Ok(id));
    assert!(ModelId::from_folder_name("a--b:Q4").is_err());
    for id in ["a/b:", "b:Q4", "a/b:c:d", "a/b:../c", "a/b:c/d", "a/b:c@v1", "a/b+c"] {
        assert!(ModelId::new(id).is_err(), "{id:?}");
    }
}

#[test]
fn paths_are_not_model_ids() {
    let long = "a".repeat(97);
    let ids = ["", ".", "..", "../a", "a/..", "/a", "a/", "a/b/c", "a\\b", "~/a", "C:a", "a b"];
    for id in ids.into_iter().chain(["a--b", "a-/b", "a/b\0", "a/b?x", "a/é", ".git", &long]) {
        assert!(ModelId::new(id).is_err(), "{id:?}");
        assert!(serde_json::from_value::<ModelId>(id.into()).is_err(), "{id:?}");
    }
}

#[test]
fn random_ids_are_version_4_uuids() {
    assert_eq!(InstanceId::from_random(0).as_str(), "00000000-0000-4000-8000-000000000000");
    assert_eq!(InstanceId::from_random(!0).as_str(), "ffffffff-ffff-4fff-bfff-ffffffffffff");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4096, ..<_>::default() })]

    #[test]
    fn a_folder_name_is_one_component_and_leads_back(text in "[ab./_@\\\\-]{0,6}") {
        if let Ok(id) = ModelId::new(&text) {
            let folder = id.folder_name();
            let components: Vec<_> = Path::new(&folder).components().collect();
            prop_assert_eq!(components, [Component::Normal(folder.as_ref())]);
            prop_assert_eq!(ModelId::from_folder_name(&folder), Ok(id));
        }
    }
}
