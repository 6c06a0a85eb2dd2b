use exo_checkpoint::GgufModels;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const REPOSITORY: [&str; 10] = [
    "README.md",
    "M-3.2-BF16.gguf",
    "M-3.2-Q4_K_M.gguf",
    "M-3.2-UD-Q4_K_M.gguf",
    "M-3.2-UD-Q4_K_XL.gguf",
    "m-3.2.q5_0.gguf",
    "M-3.2-Q6_K-imat.gguf",
    "Q8_0/M-3.2-Q8_0-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "imatrix_unsloth.gguf",
];

#[test]
fn a_tag_chooses_one_model_in_any_case() {
    let models = GgufModels::among(REPOSITORY);
    let choose = |tag| models.choose(Some(tag)).unwrap().join(" ");
    assert_eq!(choose("q4_k_m"), "M-3.2-Q4_K_M.gguf");
    assert_eq!(choose("UD-Q4_K_M"), "M-3.2-UD-Q4_K_M.gguf");
    assert_eq!(choose("Q4_K_XL"), "M-3.2-UD-Q4_K_XL.gguf");
    assert_eq!(choose("Q5_0"), "m-3.2.q5_0.gguf");
    assert_eq!(choose("Q6_K"), "M-3.2-Q6_K-imat.gguf");
    assert_eq!(choose("M-3.2-BF16.gguf"), "M-3.2-BF16.gguf");
    assert_eq!(
        choose("Q8_0"),
        "Q8_0/M-3.2-Q8_0-00001-of-00002.gguf Q8_0/M-3.2-Q8_0-00002-of-00002.gguf"
    );
    for (tag, fault) in [(Some("F16"), "no GGUF file"), (Some("UD"), "several"), (None, "several")]
    {
        let error = models.choose(tag).unwrap_err();
        assert!(error.contains(fault) && error.contains("BF16 or Q4_K_M"), "{error}");
    }
    assert_eq!(GgufModels::unless_safetensors(["a.gguf", "model.safetensors"]).count(), 0);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..<_>::default() })]

    #[test]
    fn each_model_has_a_tag_of_its_own(
        names in prop::collection::vec("(é|UD|a|1|-|_|\\.){1,5}(-0000[0-2]-of-00002)?\\.gguf", 0..6),
    ) {
        let models = GgufModels::among(names.iter().map(String::as_str));
        let chosen = models.tags().map(|tag| models.choose(Some(tag)).unwrap());
        prop_assert_eq!(chosen.collect::<std::collections::BTreeSet<_>>().len(), models.count());
    }
}
