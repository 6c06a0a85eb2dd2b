//! The lists without a model: a row is one number, and a query sums the rows that it sees.

use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, Dtype};

use super::batcher::{MAX_IDLE_STEPS, MIN_AGE};
use super::sequence::{Batch, SequenceKv};
use super::*;
use crate::cache::{Cache, REWIND_TOKENS, Step};
use crate::error::Result;
use crate::mlx::shaders::Noise;
use crate::mlx::shaders::emulator::start;

const RATIO: usize = 4;
const SHAPES: [ListShape; 3] =
    [ListShape::Full, ListShape::Window { size: 5, reach: 8 }, ListShape::Pooled { ratio: RATIO }];

struct Layers {
    batcher: Rc<Batcher>,
    keys: [ListKey; 3],
}

#[derive(Default)]
struct Sequence {
    cache: Cache,
    tokens: Vec<f32>,
    /// The least that it may be truncated to.
    shortest: usize,
}

/// A pooled row is the last token of its run.
fn rows_of(tokens: &[f32], shape: ListShape, rows: Range<usize>) -> Vec<f32> {
    let ratio = if let ListShape::Pooled { ratio } = shape { ratio } else { 1 };
    rows.map(|row| tokens[(row + 1) * ratio - 1]).collect()
}

impl Sequence {
    fn truncate(&mut self, length: usize) {
        self.cache.truncate(length).unwrap();
        self.tokens.truncate(length);
    }

    fn fork(&self) -> Self {
        Self { cache: self.cache.fork(), tokens: self.tokens.clone(), shortest: self.shortest }
    }
}

impl Layers {
    fn new(allowance: usize) -> Self {
        let batcher = Rc::new(Batcher::default());
        batcher.set_allowance(allowance);
        Self { keys: SHAPES.map(|shape| batcher.declare(shape)), batcher }
    }

    fn prefill(&self, length: usize) -> Sequence {
        let mut sequence = Sequence::default();
        self.step(vec![(&mut sequence, (0..length).map(|at| (at % 97) as f32).collect())]);
        sequence
    }

    fn decode(&self, sequences: &mut [Sequence]) {
        self.step(sequences.iter_mut().map(|sequence| (sequence, vec![1.0])).collect());
    }

    fn append(key: &ListKey, tokens: &Array, group: &Group) -> Result<()> {
        let mut new = group.tokens.split_heads(tokens, 1)?;
        if matches!(key.shape, ListShape::Pooled { .. }) {
            let ends = group.appended(key).map(|(at, row)| (at, (row + 1) * RATIO - 1));
            if ends.clone().next().is_none() {
                return group.append(key, &[]);
            }
            let window = ListKey { index: 1, shape: SHAPES[1], ..key.clone() };
            new = group.gather(&window, ends)?.reshape(&[1, 1, -1, 1])?;
        }
        group.append(key, &[new])
    }

    /// As a product, so that a masked NaN spoils it.
    fn sums(key: &ListKey, group: &Group) -> Result<Array> {
        let Some(Keys { vectors, mask }) = group.keys(key, &(0..group.width))? else {
            return Ok(Array::zeros::<f32>(&ffi::dims([group.sequences() * group.width, 1]))?);
        };
        let sums = match mask {
            Some(mask) => mask.as_dtype(Dtype::Float32)?.matmul(vectors)?,
            None => vectors.sum_axis(2, true)?,
        };
        Ok(sums.reshape(&[-1, 1])?)
    }

    /// Checks every row of the sequences that have no NaN of their own.
    fn step(&self, batch: Vec<(&mut Sequence, Vec<f32>)>) {
        let tokens: Vec<_> = batch.iter().flat_map(|(_, new)| new).copied().collect();
        let tokens = Array::from_slice(&tokens, &ffi::dims([tokens.len(), 1]));
        let (mut step, mut rows) = (Step::new(tokens.clone()), Vec::new());
        for (Sequence { cache, tokens, shortest }, new) in batch {
            tokens.extend(&new);
            *shortest = tokens.len().saturating_sub(REWIND_TOKENS).max(*shortest);
            let tokens = &*tokens;
            rows.extend((cache.tokens()..tokens.len()).map(|position| (tokens, position)));
            step.push(cache, new.len());
        }
        for key in &self.keys {
            let each = |group: &Group, _: &Step| {
                Self::append(key, &tokens, group)?;
                Self::sums(key, group)
            };
            let found = ffi::to_floats(&step.by_group(key, each).unwrap()).unwrap();
            assert_eq!(found.len(), rows.len());
            for (found, &(tokens, position)) in found.into_iter().zip(&rows) {
                let seen = rows_of(tokens, key.shape, key.shape.visible(position));
                if tokens.iter().all(|token| token.is_finite()) {
                    assert_eq!(found, seen.iter().sum::<f32>(), "{:?} at {position}", key.shape);
                }
            }
        }
    }

    fn batch_of(&self, sequence: &mut Sequence) -> Option<Rc<Batch>> {
        Some(SequenceKv::of(&mut sequence.cache, &self.batcher).batch()?.0)
    }

    /// The members and the capacity of each batch.
    fn layout(&self) -> Vec<(usize, usize)> {
        let batches = self.batcher.batches();
        let mut layout: Vec<_> = batches.iter().map(|it| (it.members.len(), it.capacity)).collect();
        layout.sort_unstable();
        layout
    }

    /// From the sizes of the buffers, less what admission sets aside for each member.
    fn padding(&self, sequences: &mut [Sequence]) -> usize {
        let batches = self.batcher.batches();
        let held: usize = batches.iter().map(|it| it.lists[0].borrow().buffers()[0].size()).sum();
        let members = sequences.iter_mut().filter_map(|it| self.batch_of(it).and(Some(&it.tokens)));
        let counted = |it: &Vec<_>| (it.len() + MAX_BATCHED_ROWS).next_multiple_of(ArrayKv::BLOCK);
        held.saturating_sub(members.map(counted).sum())
    }
}

#[test]
fn any_steps_see_their_own_rows_only_and_keep_the_padding_allowed() {
    let _turn = start();
    let mut noise = Noise::default();
    let mut below = |end: usize| (noise.between(0.0, end as f32, 1)[0] as usize).min(end - 1);
    for allowance in [0, 600, usize::MAX / 2] {
        let (layers, mut sequences) = (Layers::new(allowance), Vec::new());
        let mut batched_rows = 0;
        for _ in 0..250 {
            while sequences.len() < 3 {
                sequences.push(layers.prefill([1, 240, 300, 500][below(4)] + below(9)));
            }
            let chosen = below(sequences.len());
            let Sequence { cache, tokens, shortest } = &mut sequences[chosen];
            let (length, shortest) = (tokens.len(), *shortest);
            let earlier = shortest + below(length + 1 - shortest);
            match below(24) {
                0 | 1 => drop(sequences.remove(chosen)),
                2 => sequences.insert(chosen, layers.prefill(1 + below(270))),
                3 => sequences.swap(chosen, 0),
                4 => sequences[chosen].truncate(earlier),
                5 => {
                    let mut fork = sequences[chosen].fork();
                    fork.truncate(earlier);
                    sequences.push(fork);
                }
                6 | 7 if earlier >= RATIO => {
                    for key in &layers.keys {
                        let rows = key.shape.visible(earlier - 1);
                        let found = ffi::to_floats(&key.export(cache, &rows).unwrap()[0]).unwrap();
                        assert_eq!(found, rows_of(tokens, key.shape, rows));
                    }
                }
                _ => {}
            }

            let mut batch = Vec::new();
            for sequence in &mut sequences {
                let count = match below(60) {
                    0..8 => continue,
                    8 => MAX_BATCHED_ROWS + 1,
                    9..30 => 1 + below(MAX_BATCHED_ROWS),
                    _ => 1,
                };
                let mut new: Vec<_> = (0..count).map(|_| below(1000) as f32).collect();
                // A draft token that breaks the model, and is taken back.
                if count > 1 && below(3) == 0 {
                    new[1 + below(count - 1)] = f32::NAN;
                }
                batched_rows += usize::from(layers.batch_of(sequence).is_some());
                batch.push((sequence, new));
            }
            if !batch.is_empty() {
                layers.step(batch);
                assert!(layers.padding(&mut sequences) <= allowance);
            }
            for sequence in &mut sequences {
                if let Some(broken) = sequence.tokens.iter().position(|token| token.is_nan()) {
                    sequence.truncate(broken);
                }
            }
        }
        assert!(batched_rows > 250, "only {batched_rows} with an allowance of {allowance}");
    }
}

#[test]
fn a_long_sequence_does_not_pad_short_ones() {
    let _turn = start();
    let layers = Layers::new(usize::MAX / 2);
    let mut sequences: Vec<_> = (0..31).map(|at| layers.prefill(10 + 10 * at)).collect();
    let mut long = layers.prefill(20);
    for _ in 0..100 {
        // Without the sums, which would take long.
        let tokens = Array::zeros::<f32>(&[1000, 1]).unwrap();
        let mut step = Step::new(tokens.clone());
        step.push(&mut long.cache, 1000);
        for key in &layers.keys {
            let append = |group: &Group, _: &Step| {
                Layers::append(key, &tokens, group).map(|()| tokens.clone())
            };
            step.by_group(key, append).unwrap();
        }
        long.tokens.extend([0.0; 1000]);
    }
    sequences.insert(7, long);
    layers.decode(&mut sequences);
    assert_eq!(layers.layout(), [(31, 512)]);
}

#[test]
fn a_pipelines_batches_take_turns_without_being_copied() {
    let _turn = start();
    let layers = Layers::new(0);
    let mut sequences: Vec<_> = (0..9).map(|at| layers.prefill(10 + at)).collect();
    layers.decode(&mut sequences);
    assert_eq!(layers.layout(), [(9, 256)]);
    let turns = |sequences: &mut [Sequence]| {
        for _ in 0..2 * MIN_AGE {
            sequences.chunks_mut(3).for_each(|batch| layers.decode(batch));
        }
        sequences.iter_mut().map(|it| layers.batch_of(it).unwrap()).collect::<Vec<_>>()
    };
    let (before, after) = (turns(&mut sequences), turns(&mut sequences));
    assert_eq!(layers.layout(), [(3, 256); 3]);
    assert!(before.iter().zip(&after).all(|(before, after)| Rc::ptr_eq(before, after)));
}

#[test]
fn members_that_miss_steps_do_not_cause_a_copy_at_each() {
    let _turn = start();
    let layers = Layers::new(0);
    let mut sequences: Vec<_> = (0..6).map(|at| layers.prefill(10 + at)).collect();
    let mut batches: Vec<Rc<Batch>> = Vec::new();
    for step in 0..5 * MIN_AGE {
        layers.decode(&mut sequences[step % 2..]);
        let batch = layers.batch_of(&mut sequences[5]).unwrap();
        if !batches.last().is_some_and(|last| Rc::ptr_eq(last, &batch)) {
            batches.push(batch);
        }
    }
    assert!(batches.len() <= 5, "{}", batches.len());
}

#[test]
fn sequences_that_arrive_one_by_one_are_soon_one_batch() {
    let _turn = start();
    for gap in 1..4 {
        let (layers, mut sequences) = (Layers::new(0), Vec::new());
        for _ in 0..7 {
            sequences.extend([layers.prefill(5), layers.prefill(6)]);
            (0..gap).for_each(|_| layers.decode(&mut sequences));
        }
        (0..MIN_AGE).for_each(|_| layers.decode(&mut sequences));
        assert_eq!(layers.layout(), [(14, 256)]);
    }
}

#[test]
fn ended_sequences_give_their_padding_back() {
    let _turn = start();
    let layers = Layers::new(600);
    let mut sequences: Vec<_> = [10, 20, 300, 310].map(|length| layers.prefill(length)).into();
    layers.decode(&mut sequences);
    assert_eq!(layers.layout(), [(4, 512)]);

    sequences.pop();
    layers.batcher.compact().unwrap();
    assert_eq!(layers.layout(), [(3, 512)]);

    // As cached prefixes, they are in no further step.
    let mut other = [layers.prefill(5)];
    (0..MAX_IDLE_STEPS).for_each(|_| layers.decode(&mut other));
    assert_eq!(layers.layout(), []);

    layers.decode(&mut sequences);
    layers.batcher.set_allowance(0);
    layers.batcher.compact().unwrap();
    assert_eq!(layers.padding(&mut sequences), 0);
    layers.decode(&mut sequences);
    assert_eq!(layers.layout(), [(2, 256)]);
}

#[test]
fn a_step_that_only_reads_sees_up_to_its_position_and_moves_nothing() {
    let _turn = start();
    let layers = Layers::new(600);
    let mut sequences: Vec<_> = [30, 400, 20].map(|length| layers.prefill(length)).into();
    (0..MIN_AGE).for_each(|_| layers.decode(&mut sequences));
    sequences.push(layers.prefill(40));
    let (mut step, mut all) = (Step::new(index_array([0; 3])), Vec::new());
    for Sequence { cache, tokens, .. } in &mut sequences[1..] {
        step.push_reading(cache, tokens.len() - 3);
        all.push(&*tokens);
    }
    for key in &layers.keys {
        let found = step.by_group(key, |group, _| Layers::sums(key, group)).unwrap();
        let seen = |it: &&Vec<f32>| rows_of(it, key.shape, key.shape.visible(it.len() - 3));
        let expected: Vec<f32> = all.iter().map(|it| seen(it).iter().sum()).collect();
        assert_eq!(ffi::to_floats(&found).unwrap(), expected);
    }
    assert_eq!(layers.layout(), [(3, 512)]);
}
