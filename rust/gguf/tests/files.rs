//! `tests/models/test_gguf.py` compares each type with another implementation.

use std::io::{ErrorKind, Read, Seek, SeekFrom};

use exo_gguf::{Half, Header, HeaderError, Part, Table, Tensor, TensorType, Value};
use half::f16;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn tensor(name: &str, [rows, columns]: [u64; 2], kind: u32, offset: u64) -> Vec<u8> {
    let shape = [columns.to_le_bytes(), rows.to_le_bytes()].concat();
    [&text(name)[..], &2u32.to_le_bytes(), &shape, &kind.to_le_bytes(), &offset.to_le_bytes()]
        .concat()
}

/// With a number, a list of two texts, and 256 bytes of data.
fn file(tensors: &[Vec<u8>]) -> Vec<u8> {
    let counts = [(tensors.len() as u64).to_le_bytes(), 2u64.to_le_bytes()].concat();
    let number = [&text("count")[..], &[4, 0, 0, 0], &7u32.to_le_bytes()].concat();
    let list = [&text("words")[..], &[9, 0, 0, 0, 8, 0, 0, 0], &2u64.to_le_bytes()].concat();
    let start = b"GGUF\x03\0\0\0".to_vec();
    let mut file = [start, counts, number, list, text("a"), text("bc"), tensors.concat()].concat();
    file.resize(file.len().next_multiple_of(32) + 256, 0);
    file
}

fn sound_file() -> Vec<u8> {
    file(&[tensor("a", [2, 32], 2, 0), tensor("b", [3, 16], 0, 64)])
}

fn parse(file: &[u8]) -> Result<Header, HeaderError> {
    Header::parse(file, file.len() as u64)
}

#[test]
fn a_header_gives_metadata_and_where_each_tensor_is() {
    let file = sound_file();
    let (header, end) = (parse(&file).unwrap(), file.len() as u64);
    assert_eq!(header.metadata["count"], Value::Integer(7));
    let Value::List(words) = &header.metadata["words"] else { panic!("{header:?}") };
    assert_eq!(words.texts().unwrap(), ["a", "bc"]);
    assert_eq!(words.numbers(), None);
    assert_eq!(header.tensors[0].bytes, end - 256..end - 220);
    assert_eq!((&header.tensors[1].shape[..], header.tensors[1].bytes.end), (&[3, 16][..], end));
    assert_eq!(Header::parse(&file[..60], end), Err(HeaderError::Incomplete));
}

#[test]
fn what_is_wrong_with_a_header_is_named() {
    let patched = |at: usize, bytes: &[u8]| {
        let mut file = sound_file();
        file[at..][..bytes.len()].copy_from_slice(bytes);
        file
    };
    let cases = [
        (Vec::new(), "it is empty"),
        (b"version https://git-lfs".to_vec(), "git lfs pull"),
        (b"<html>".to_vec(), "not a GGUF file"),
        (patched(4, &[1]), "version 1"),
        (patched(4, &[0, 0, 0, 3]), "big-endian"),
        (patched(8, &[255; 8]), "claims to have"),
        (patched(24, &[255; 8]), "truncated"),
        (file(&[tensor("a", [2, 256], 16, 0)]), "tensor a has type IQ2_XXS"),
        (file(&[tensor("a", [2, 32], 999, 0)]), "tensor a has type 999"),
        (file(&[tensor("a", [32, 2], 2, 0)]), "cannot be Q4_0"),
        (file(&[tensor("a", [0, 32], 2, 0)]), "cannot be Q4_0"),
        (file(&[tensor("a", [1 << 40, 1 << 40], 0, 0)]), "cannot be F32"),
        (file(&[tensor("a", [2, 32], 2, u64::MAX - 40)]), "truncated"),
        (file(&[tensor("a", [2, 32], 2, 0), tensor("b", [2, 32], 2, 32)]), "a and b overlap"),
    ];
    for (file, reason) in cases {
        let found = parse(&file).unwrap_err().to_string();
        assert!(found.contains(reason), "{found:?} lacks {reason:?}");
    }
    let whole = sound_file();
    for length in 4..whole.len() {
        assert!(parse(&whole[..length]).unwrap_err().to_string().contains("truncated"));
    }
}

/// One part of a tensor that has these blocks, from byte `start` on.
fn read(kind: TensorType, blocks: &[u8], part: Part, start: u64) -> std::io::Result<Vec<u8>> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, blocks)?;
    let shape = vec![blocks.len() / kind.block_bytes(), kind.block_weights()];
    let tensor = Tensor { name: "w".into(), kind, shape, bytes: 0..blocks.len() as u64 };
    let mut reader = Table { tensor, part, order: None }.open(file.path())?;
    reader.seek(SeekFrom::Start(start))?;
    let mut bytes = vec![0; (reader.seek(SeekFrom::End(0))? - start) as usize];
    reader.seek(SeekFrom::Start(start))?;
    reader.read_exact(&mut bytes).map(|()| bytes)
}

#[test]
fn a_large_read_gives_what_small_ones_do() {
    let kind = TensorType::Q5_K;
    // More than all threads take at once, in a cycle that no piece is a multiple of.
    let cycle: Vec<u8> = (0..11 * 176u32).map(|at| (at * at / 7 % 251) as u8).collect();
    let once = read(kind, &cycle, Part::Codes, 0).unwrap();
    assert!(read(kind, &cycle.repeat(2500), Part::Codes, 13).unwrap() == once.repeat(2500)[13..]);
}

#[test]
fn a_scale_that_is_no_number_is_an_error() {
    for kind in TensorType::ALL {
        let part = match kind.bits() {
            None => Part::Cast(Half::F16),
            Some(_) if kind == TensorType::MXFP4 => Part::Exponents,
            Some(_) => Part::Scales(Half::F16),
        };
        let error = read(kind, &vec![0xff; kind.block_bytes()], part, 0).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidData, "{kind:?}");
        if kind.nested_bits().is_some() {
            assert!(read(kind, &vec![0xff; kind.block_bytes()], Part::NestedFactors, 0).is_err());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 512, ..<_>::default() })]

    #[test]
    fn a_damaged_header_is_refused_or_stays_within_its_file(
        changes in prop::collection::vec((0..180usize, any::<u8>()), 1..4),
    ) {
        let mut file = sound_file();
        changes.into_iter().for_each(|(at, byte)| file[at] = byte);
        for tensor in parse(&file).map_or(Vec::new(), |header| header.tensors) {
            prop_assert!(!tensor.bytes.is_empty() && tensor.bytes.end <= file.len() as u64);
        }
    }

    #[test]
    fn q6_k_keeps_the_half_with_the_larger_scale(code in 0..64u8, scales in any::<[i8; 2]>()) {
        let block = [
            &[(code & 15) * 0x11; 128][..],
            &[(code >> 4) * 0x55; 64],
            &scales.map(i8::cast_unsigned).repeat(8),
            &f16::ONE.to_le_bytes(),
        ];
        let read = |part| read(TensorType::Q6_K, &block.concat(), part, 0).unwrap();
        let first = |bytes: Vec<u8>| f16::from_le_bytes([bytes[0], bytes[1]]).to_f32();
        let (scale, bias) = (first(read(Part::Scales(Half::F16))), first(read(Part::Biases(Half::F16))));
        let (codes, scales) = (read(Part::Codes), scales.map(f32::from));
        for half in 0..2 {
            let expected = (f32::from(code) - 32.0) * scales[half];
            let error = (f32::from(codes[16 * half]) * scale + bias - expected).abs();
            let larger = scales[1 - half].abs();
            let limit = if scales[half].abs() > larger { 0.0 } else { larger / 4.0 };
            prop_assert!(error <= limit, "{error} is over {limit}");
        }
    }
}
