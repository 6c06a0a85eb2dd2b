use super::*;
use crate::mlx::shaders::Noise;
use crate::mlx::shaders::emulator::start;

const PLAIN: Causal = Causal {
    device: Device::Cpu,
    scale: 0.2,
    window: None,
    sinks: None,
    lookahead: None,
    max_scores: usize::MAX,
    bands: None,
};
const DEVICES: [Device; 3] = [Device::Cpu, Device::Metal, Device::Cuda];
const WIDTH: usize = 32;

fn heads(noise: &mut Noise, [sequences, heads, tokens]: [usize; 3]) -> Array {
    let values = noise.array([sequences * heads, tokens * WIDTH]);
    values.reshape(&ffi::dims([sequences, heads, tokens, WIDTH])).unwrap()
}

/// The same keys and values as floats, and in 8 bits.
fn both_forms(noise: &mut Noise, shape: [usize; 3]) -> [[Matrix; 2]; 2] {
    let parts = products::quantize(&[heads(noise, shape), heads(noise, shape)], WIDTH).unwrap();
    let floats = products::dequantize(&parts, WIDTH).unwrap();
    [products::keys_and_values(floats, None), products::keys_and_values(parts, Some(WIDTH))]
}

fn sinks() -> Array {
    Array::from_slice(&[0.0f32, 1.0, 2.0, 3.0, -1.0, 0.5], &[6])
}

#[track_caller]
fn assert_close(found: Result<Array>, expected: &Array) {
    let found = found.unwrap();
    assert_eq!(found.shape(), expected.shape());
    let [found, expected] = [&found, expected].map(|array| ffi::to_floats(array).unwrap());
    // Some GPUs multiply float32 matrices with a 10-bit mantissa.
    let limit = if ffi::metal::is_available() { 1e-2 } else { 1e-5 };
    assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < limit));
}

#[test]
fn blocks_of_any_size_and_8_bits_give_what_one_call_does() {
    let _turn = start();
    let noise = &mut Noise::default();
    let (queries, forms) = (heads(noise, [1, 6, 11]), both_forms(noise, [1, 3, 20]));
    let (sinks, lookahead) = (sinks(), [0, 0, 4, 3, 2, 1, 0, 0, 2, 1, 0]);
    for whole in [
        PLAIN,
        Causal { window: Some(5), sinks: Some(&sinks), ..PLAIN },
        Causal { window: Some(14), ..PLAIN },
        Causal { lookahead: Some(&lookahead), ..PLAIN },
        Causal { lookahead: Some(&lookahead), window: Some(5), ..PLAIN },
    ] {
        let expected = whole.attend(&queries, forms[0].each_ref()).unwrap();
        for (kv, device) in forms.iter().flat_map(|kv| DEVICES.map(|device| (kv, device))) {
            for max_scores in [1, 80, 130, 440, 900, usize::MAX] {
                let causal = Causal { max_scores, device, ..whole };
                assert_close(causal.attend(&queries, kv.each_ref()), &expected);
            }
        }
    }
}

#[test]
fn a_batch_gets_the_same_from_each_devices_operations() {
    let _turn = start();
    let (noise, sinks) = (&mut Noise::default(), sinks());
    let forms = both_forms(noise, [3, 2, 20]);
    for rows in [1, 3, 11] {
        let queries = heads(noise, [3, 6, rows]);
        let mask = noise.array([3 * rows, 20]).gt(Array::from_f32(-1.0)).unwrap();
        let mask = mask.reshape(&ffi::dims([3, 1, rows, 20])).unwrap();
        let whole = Causal { sinks: Some(&sinks), ..PLAIN };
        let [Matrix::Dense(keys), Matrix::Dense(values)] = &forms[0] else { unreachable!() };
        let expected = whole.fused([&queries, keys, values], Some(Mask::Array(&mask))).unwrap();
        for (kv, device) in forms.iter().flat_map(|kv| DEVICES.map(|device| (kv, device))) {
            for max_scores in [1, usize::MAX] {
                let causal = Causal { max_scores, device, ..whole };
                assert_close(causal.attend_masked(&queries, kv.each_ref(), &mask), &expected);
            }
        }
    }
}

#[test]
fn on_cuda_a_lone_query_has_a_mask_or_keys_that_begin_their_buffer() {
    for window in [CUDNN_DECODE_KEYS, 512] {
        let on = |device| Causal { device, window: Some(window), ..PLAIN };
        for position in 0..3 * window {
            let seen = on(Device::Cuda).visible(position..position + 1);
            assert!(seen.start == 0 || on(Device::Cuda).needs_mask(1, seen.len()));
            assert!(!on(Device::Metal).needs_mask(1, seen.len()));
        }
    }
}
