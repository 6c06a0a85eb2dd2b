use crate::{assert_close, cpus};

#[test]
fn values_are_squeezed_to_within_the_cap() {
    let steps = (-10_000..10_001).map(|step| step as f32 / 50.0);
    let input: Vec<_> = steps.chain([1e30, -1e30]).collect();
    let expected: Vec<_> = input.iter().map(|&x| 30.0 * (f64::from(x) / 30.0).tanh()).collect();
    for cpu in cpus() {
        let mut found = vec![f32::NAN; input.len()];
        cpu.soft_cap(&input, 30.0, &mut found);
        assert_close(&found, &expected, 1e-5, cpu.isa().name());
        cpu.soft_cap(&[f32::NAN], 30.0, &mut found[..1]);
        assert!(found[0].is_nan());
    }
}
