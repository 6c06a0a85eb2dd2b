//! Generated safetensors headers and JSON. `PROPTEST_CASES` makes a run longer.

use exo_checkpoint::{PREFIX_BYTES, header_length, parse_header, parse_json};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

const DTYPES: [(&str, u64); 4] = [("U8", 1), ("BF16", 2), ("F32", 4), ("I64", 8)];
const EXTREMES: [u64; 7] = [0, 1, 7, 1 << 32, 1 << 62, u64::MAX - 8, u64::MAX];

/// A valid header, and the length of its data.
fn header() -> impl Strategy<Value = (Value, u64)> {
    let tensor = (select(&DTYPES[..]), prop::collection::vec(0..5u64, 0..4));
    prop::collection::vec(tensor, 1..5).prop_map(|tensors| {
        let mut header = Map::new();
        let mut end = 0;
        for (index, ((dtype, size), shape)) in tensors.into_iter().enumerate() {
            let start = end;
            end += size * shape.iter().product::<u64>();
            let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
            header.insert(format!("t{index}"), entry);
        }
        (header.into(), end)
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn fuzz_a_header_that_is_accepted_gives_each_tensor_its_own_bytes(
        (mut header, data_bytes) in header(),
        numbers in prop::collection::vec((
            0..4,
            select(&["shape/0", "shape/1", "data_offsets/0", "data_offsets/1", "dtype"][..]),
            prop_oneof![select(&EXTREMES[..]), 0..64u64],
        ), 0..3),
        garbled in prop::option::weighted(0.2, any::<(Index, u8)>()),
        missing_bytes in select(&[0, 0, 0, 1, 9][..]),
    ) {
        let is_intact = numbers.is_empty() && garbled.is_none() && missing_bytes == 0;
        for (tensor, path, number) in numbers {
            if let Some(field) = header.pointer_mut(&format!("/t{tensor}/{path}")) {
                *field = number.into();
            }
        }
        let mut text = header.to_string().into_bytes();
        if let Some((index, byte)) = garbled {
            *index.get_mut(&mut text) = byte;
        }
        let mut free_from = PREFIX_BYTES + text.len() as u64;
        let file_size = free_from + data_bytes - missing_bytes;

        let parsed = parse_header(&text, file_size);
        prop_assert!(parsed.is_ok() || !is_intact, "{parsed:?}");
        for entry in parsed.unwrap_or_default() {
            let size = entry.shape.iter().fold(entry.dtype.size(), |a, &b| a.saturating_mul(b));
            prop_assert!(free_from <= entry.bytes.start && entry.bytes.end <= file_size);
            prop_assert_eq!(entry.bytes.end - entry.bytes.start, size as u64);
            free_from = entry.bytes.end;
        }
    }

    #[test]
    fn fuzz_a_header_length_that_is_accepted_lies_in_the_file(
        length in prop_oneof![select(&EXTREMES[..]), 0..64u64],
        file_size in 0..80u64,
    ) {
        let prefix = &length.to_le_bytes()[..file_size.min(PREFIX_BYTES) as usize];
        let fits = length.checked_add(PREFIX_BYTES).is_some_and(|end| end <= file_size);
        prop_assert_eq!(header_length(prefix, file_size).ok(), fits.then_some(length));
    }

    #[test]
    fn fuzz_non_finite_words_are_replaced_only_outside_strings(
        fragments in prop::collection::vec(select(&["NaN", "Infinity", "\"", "\\", "界"][..]), 0..8),
    ) {
        let text = json!(fragments.concat());
        let parsed = parse_json(format!("[{text}, NaN, {text}, -Infinity]").as_bytes());
        prop_assert_eq!(parsed, Ok(json!([text, null, text, f64::MIN])));
    }
}
