use exo_types::KeepAlive;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

/// As it is written again.
fn seconds(given: &Value) -> Option<f64> {
    json!(serde_json::from_value::<KeepAlive>(given.clone()).ok()?).as_f64()
}

#[test]
fn durations_mean_what_they_do_to_ollama() {
    let cases = [
        (json!([300, 300.0, "5m", "+5m", "4m60s", "5m0s", "300000ms", "300", " 5m "]), Some(300.0)),
        (json!([0.5, ".5s", "500ms", "500000us", "500000µs", "500000000ns"]), Some(0.5)),
        (json!(["24h", "1d", "23.5h30m"]), Some(86_400.0)),
        (json!([0, -0.0, "0", "0s", "-0", "0.0", "0h0m"]), Some(0.0)),
        (json!([-1, -0.5, "-1", "-1m", "-1h30m", "never", 1e300, "9999999999h"]), Some(-1.0)),
        (json!(["", "-", ".", "m", "5x", "5m3", "5 m", "1.2.3s", "--1", "1h-5m"]), None),
        (json!(["nan", "inf", "1e3", true, null, [5], {}]), None),
    ];
    for (spellings, expected) in cases {
        for given in spellings.as_array().unwrap() {
            assert_eq!(seconds(given), expected, "{given}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_parts_of_a_duration_add_up(h in 0..9999_u32, m in 0..9999_u32, s in 0..9999_u32) {
        let total = f64::from(h * 3600 + m * 60 + s);
        prop_assert_eq!(seconds(&json!(format!("{h}h{m}m{s}s"))), Some(total));
    }

    #[test]
    fn any_text_is_refused_or_is_a_duration(text in "[-+.0-9hmsµné ]{0,12}") {
        prop_assert!(seconds(&json!(text)).is_none_or(|it| it >= 0.0 || it == -1.0));
    }
}
