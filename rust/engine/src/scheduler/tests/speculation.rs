//! What speculation and splits gain, in simulated time. `--nocapture` shows the figures.

use super::fake_model::hash_of;
use super::timed::{DEVICES, Device, Drafter, LARGE_EXPERTS, Simulation};

const CPU: Device = DEVICES[0];
const GPU: Device = DEVICES[1];
const EXPERTS: Device = DEVICES[2];
/// The 1.7B model on one thread, and the 135M one in bfloat16.
const ONE_THREAD: Device = Device { weights: |rows| f64::hypot(0.066, 0.012 * rows), ..CPU };
const SMALL: Device = Device { weights: |rows| f64::hypot(0.02, 0.0015 * rows), ..CPU };
/// Each row reads experts of its own.
const SPARSE: Device = Device { name: "sparse", weights: |rows| 0.004 + 0.026 * rows, ..CPU };

const REPLY_TOKENS: usize = 250;

/// Never repeats itself.
fn novel(position: usize) -> u32 {
    2 * position as u32
}

/// Repeats three tokens often, and goes on as before one time in seven.
fn prose(position: usize) -> u32 {
    2 * (hash_of(position) % 7) as u32
}

/// Copies what came before, with a change in one token of thirty.
fn edited(position: usize) -> u32 {
    novel(if hash_of(position).is_multiple_of(30) { position } else { position % 150 })
}

#[derive(Clone, Copy)]
enum Source {
    Lookup,
    /// Each with the seconds of a token, and how often it is right.
    Model(f64, f64),
    Head(f64, f64),
}

#[derive(Clone, Copy)]
struct Setup {
    device: Device,
    shares: &'static [f64],
    hop_seconds: f64,
    compile_seconds: f64,
    is_noisy: bool,
    num_streams: u64,
    prompt_tokens: usize,
    text: fn(usize) -> u32,
    source: Option<Source>,
}

impl Setup {
    fn new(device: Device, text: fn(usize) -> u32, source: Source) -> Self {
        Self {
            device,
            shares: &[1.0],
            hop_seconds: 0.0002,
            compile_seconds: 0.0,
            is_noisy: false,
            num_streams: 1,
            prompt_tokens: 200,
            text,
            source: Some(source),
        }
    }

    fn simulation(self) -> Simulation {
        let mut simulation = Simulation::new(self.device, self.shares.len());
        let mut limits = simulation.scheduler.limits().clone();
        limits.has_draft_model = matches!(self.source, Some(Source::Model(..)));
        limits.capacities[0].has_draft_head = matches!(self.source, Some(Source::Head(..)));
        limits.capacities[0].compiles_shapes = self.compile_seconds > 0.0;
        simulation.scheduler.set_limits(limits);
        if let Some(Source::Model(token, acceptance) | Source::Head(token, acceptance)) =
            self.source
        {
            simulation.drafter = Drafter { seconds: (token, token / 8.0), acceptance };
        }
        if self.is_noisy {
            (simulation.noise, simulation.disturbance) = (0.2, 0.03);
        }
        simulation.shares = self.shares.to_vec();
        simulation.hop_seconds = self.hop_seconds;
        simulation.compile_seconds = self.compile_seconds;
        simulation.text = self.text;
        simulation.speculate = self.source.is_some();
        simulation
    }

    /// Tokens a second while every stream runs, over the replies that follow an instance's first.
    fn speed(self) -> f64 {
        let mut simulation = self.simulation();
        let rounds = if self.is_noisy { 16 } else { 10 };
        let (mut tokens, mut seconds) = (0, 0.0);
        for round in 0..=rounds {
            let ids = round * self.num_streams..(round + 1) * self.num_streams;
            let prompt_tokens = self.prompt_tokens * (10 + round as usize) / 10;
            ids.clone().for_each(|id| simulation.submit(id, prompt_tokens, REPLY_TOKENS));
            while simulation.turn() {}
            let streams = || ids.clone().map(|id| &simulation.tokens[&id]);
            let began = streams().map(|times| times[0]).fold(0.0, f64::max);
            let ended = streams().map(|times| times[REPLY_TOKENS - 1]).fold(f64::MAX, f64::min);
            if round > 0 {
                tokens +=
                    streams().flatten().filter(|&&time| began < time && time <= ended).count();
                seconds += ended - began;
            }
        }
        tokens as f64 / seconds
    }

    fn speed_up(self) -> f64 {
        self.speed() / Self { source: None, ..self }.speed()
    }
}

/// Each case has its least ratio.
fn assert_ratios(cases: impl IntoIterator<Item = (String, f64, f64)>) {
    let shown = cases.into_iter().inspect(|(name, ratio, _)| println!("{name}: {ratio:.3}"));
    let short: Vec<_> = shown.filter(|(_, ratio, least)| ratio < least).collect();
    assert!(short.is_empty(), "{short:#?}");
}

#[test]
fn speculation_never_loses() {
    let cuda = |setup| Setup { compile_seconds: 0.15, ..setup };
    let mut cases = Vec::new();
    for device in [CPU, GPU, EXPERTS, SPARSE, LARGE_EXPERTS] {
        let step = (device.weights)(1.0);
        let setups = [
            ("prose", Setup::new(device, prose, Source::Lookup)),
            ("copying", Setup::new(device, edited, Source::Lookup)),
            ("a slow draft model", Setup::new(device, prose, Source::Model(step, 0.8))),
            ("a poor draft model", Setup::new(device, prose, Source::Model(0.1 * step, 0.1))),
            ("a marginal one", Setup::new(device, prose, Source::Model(0.3 * step, 0.4))),
            ("a poor head", Setup::new(device, prose, Source::Head(0.1 * step, 0.1))),
            ("compiling", cuda(Setup::new(device, edited, Source::Model(0.1 * step, 0.7)))),
        ];
        for (name, setup) in setups {
            let split = Setup { shares: &[0.5, 0.5], ..setup };
            let batch = Setup { num_streams: 3, prompt_tokens: 10, ..setup };
            for (variant, setup) in [("alone", setup), ("split", split), ("batch", batch)] {
                cases.push((format!("{}, {name}, {variant}", device.name), setup.speed_up(), 0.99));
            }
        }
    }
    assert_ratios(cases);
}

#[test]
fn speculation_gains_where_it_can_on_a_noisy_machine_too() {
    let batch = |setup| Setup { num_streams: 3, prompt_tokens: 10, ..setup };
    let cases = [
        ("copying on a CPU", Setup::new(CPU, edited, Source::Lookup), 2.5),
        ("copying on a GPU", Setup::new(GPU, edited, Source::Lookup), 1.8),
        ("a draft model", Setup::new(CPU, prose, Source::Model(0.004, 0.62)), 1.35),
        ("a head on a GPU", Setup::new(GPU, prose, Source::Head(0.001, 0.85)), 1.3),
        ("a head in a batch", batch(Setup::new(CPU, prose, Source::Head(0.002, 0.85))), 1.2),
    ];
    assert_ratios(cases.into_iter().flat_map(|(name, setup, least)| {
        let noisy = Setup { is_noisy: true, ..setup };
        [
            (name.into(), setup.speed_up(), least),
            (format!("{name}, noisy"), noisy.speed_up(), 0.93 * least),
        ]
    }));
}

#[test]
fn runs_behind_runs_fill_a_pipeline() {
    let distant = |acceptance| Setup {
        shares: &[0.33, 0.33, 0.34],
        hop_seconds: 0.015,
        ..Setup::new(SMALL, prose, Source::Model(0.007, acceptance))
    };
    let one_rank = |acceptance| Setup::new(ONE_THREAD, novel, Source::Model(0.008, acceptance));
    let against_one_rank = |shares, acceptance| {
        Setup { shares, ..one_rank(acceptance) }.speed() / one_rank(acceptance).speed()
    };
    let two_streams = Setup { num_streams: 2, ..distant(0.8) };
    let copying = Setup { text: edited, source: Some(Source::Lookup), ..distant(0.0) };
    let cases = [
        ("three ranks at 15 ms", distant(0.8).speed_up(), 2.0),
        ("with worse drafts", distant(0.65).speed_up(), 1.8),
        ("with two streams", two_streams.speed_up(), 1.5),
        ("copying", copying.speed_up(), 5.0),
        ("two even ranks", against_one_rank(&[0.5, 0.5], 0.62), 1.0),
        ("two ranks, the drafter counted", against_one_rank(&[0.35, 0.65], 0.62), 1.1),
        ("with better drafts", against_one_rank(&[0.35, 0.65], 0.8), 1.2),
    ];
    assert_ratios(cases.map(|(name, ratio, least)| (name.into(), ratio, least)));
}

#[test]
fn streams_and_prompts_keep_two_ranks_busy() {
    let plain = |device, shares| Setup {
        shares,
        source: None,
        ..Setup::new(device, novel, Source::Lookup)
    };
    let streams = |device, shares| {
        Setup { num_streams: 8, prompt_tokens: 4, ..plain(device, shares) }.speed()
    };
    let prefill = |shares, tokens| {
        let mut simulation = plain(ONE_THREAD, shares).simulation();
        simulation.submit(0, 300, 1);
        let began = simulation.first_token(0);
        simulation.submit(1, tokens, 1);
        simulation.first_token(1) - began
    };
    // Half a batch reads all the weights too, so the gain depends on what a row costs.
    let by_rows = Device { weights: |rows| f64::hypot(0.04, 0.02 * rows), ..CPU };
    let cases = [
        ("eight streams", streams(by_rows, &[0.5, 0.5]) / streams(by_rows, &[1.0]), 1.7),
        ("512 tokens", prefill(&[1.0], 512) / prefill(&[0.5, 0.5], 512), 1.8),
        ("2,000 tokens", prefill(&[1.0], 2000) / prefill(&[0.5, 0.5], 2000), 1.8),
    ];
    assert_ratios(cases.map(|(name, ratio, least)| (name.into(), ratio, least)));
}
