//! `tests/models/test_formats.py` checks the values. These check the sizes.

use exo_checkpoint::Dtype::{BF16, F8E4M3, F8E8M0, F16, F32, I8, I32, U8};
use exo_checkpoint::{Checkpoint, Dtype as StoredType, HeaderEntry, ModelConfig, as_loaded};
use mlx_rs::Dtype;
use serde_json::{Value, json};

use crate::error::Result;
use crate::load::{Loader, StoredMatrix};
use crate::mlx::Device;
use crate::mlx::shaders::emulator::start;

type Tensor<'a> = (&'a str, StoredType, &'a [usize]);

/// What a matrix of 200 outputs takes once it is read, and what placement expects. Every float
/// in it is `scale`.
fn sizes(keys: &Value, inputs: usize, scale: f32, tensors: &[Tensor]) -> Result<[u64; 2]> {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64, "vocab_size": 8,
        "intermediate_size": 64, "num_attention_heads": 2, "rms_norm_eps": 1e-5,
        "quantization_config": keys,
    });
    let config = ModelConfig::parse(&config).unwrap();
    let (mut entries, mut data) = (Vec::new(), Vec::new());
    for &(suffix, dtype, shape) in tensors {
        let (start, length) = (data.len() as u64, shape.iter().product::<usize>() * dtype.size());
        let pattern = if dtype == F32 { scale.to_le_bytes() } else { [0x31; 4] };
        data.extend(pattern.into_iter().cycle().take(length));
        let (name, bytes) = (format!("proj.{suffix}"), start..data.len() as u64);
        entries.push(HeaderEntry { name, dtype, shape: shape.into(), bytes });
    }
    let expected = as_loaded(&config.quantization, &entries);
    let checkpoint = Checkpoint::in_memory(entries, data);
    let loader = Loader::new(checkpoint, &config, Device::Cpu, Dtype::Bfloat16);
    StoredMatrix::find(&loader.root().at("proj"), [200, inputs])?.read(None)?;
    Ok([loader.bytes.get(), expected.iter().map(|it| it.bytes.end - it.bytes.start).sum()])
}

fn formats() -> Vec<(Value, usize, f32, Vec<Tensor<'static>>, f64)> {
    let fp8 = |scales: Tensor<'static>| vec![("weight", F8E4M3, &[200, 320][..]), scales];
    let blocks = || fp8(("weight_scale_inv", F32, &[2, 3]));
    let nvfp4: Vec<Tensor> = vec![
        ("weight", U8, &[200, 160]),
        ("weight_scale", F8E4M3, &[200, 20]),
        ("weight_scale_2", F32, &[]),
    ];
    let mxfp4: Vec<Tensor> = vec![("weight", I8, &[200, 160]), ("scale", F8E8M0, &[200, 10])];
    let ragged: Vec<Tensor> = vec![("weight", F8E4M3, &[200, 48]), ("weight_scale", F32, &[])];
    let awq: Vec<Tensor> =
        vec![("qweight", I32, &[256, 25]), ("qzeros", I32, &[2, 25]), ("scales", F16, &[2, 200])];
    let gptq: Vec<Tensor> =
        vec![("qweight", I32, &[80, 200]), ("qzeros", I32, &[3, 50]), ("scales", F16, &[3, 200])];
    vec![
        (json!({}), 320, 0.3, blocks(), 8.5),
        (json!({"scale_fmt": "ue8m0"}), 320, 0.25, blocks(), 8.25),
        (json!({}), 320, 0.3, fp8(("scale", F8E8M0, &[2, 3])), 8.25),
        (json!({}), 320, 0.3, fp8(("weight_scale", F32, &[])), 8.3),
        (json!({}), 320, 0.3, fp8(("weight_scale", BF16, &[200, 1])), 8.3),
        (json!({}), 48, 0.3, ragged, 16.0),
        (json!({}), 320, 0.3, nvfp4, 4.55),
        (json!({}), 320, 0.3, mxfp4, 4.25),
        (json!({"quant_method": "awq", "group_size": 128}), 256, 0.3, awq, 4.25),
        (json!({"quant_method": "gptq", "group_size": 128}), 320, 0.3, gptq, 8.5),
    ]
}

#[test]
fn placement_counts_what_is_in_memory() {
    let _turn = start();
    for (keys, inputs, scale, tensors, bits) in formats() {
        let expected = (bits * 200.0 * inputs as f64 / 8.0).round() as u64;
        assert_eq!(sizes(&keys, inputs, scale, &tensors).unwrap(), [expected; 2], "{tensors:?}");
    }
}

#[test]
fn a_tensor_of_any_other_shape_is_refused() {
    let _turn = start();
    let shapes: [&[usize]; 7] =
        [&[0], &[0, 0], &[7], &[7, 3], &[200, 0], &[2, 2, 2], &[0, usize::MAX]];
    for (keys, inputs, scale, tensors, _) in formats() {
        for (at, shape) in (0..tensors.len()).flat_map(|at| shapes.map(|shape| (at, shape))) {
            let mut tensors = tensors.clone();
            tensors[at].2 = shape;
            let error = sizes(&keys, inputs, scale, &tensors).unwrap_err().to_string();
            assert!(error.contains(&format!("proj.{}", tensors[at].0)), "{tensors:?}: {error}");
        }
    }
}
