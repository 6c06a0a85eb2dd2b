//! An all-reduce that is one of our kernels, for tensor splits in which every rank runs those.

use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use mlx_rs::Array;

use super::{ffi, kernel_clock};
use crate::error::Result;

/// Takes a tag that is the same on every rank, bytes for the next rank, and a buffer to fill from
/// the previous one.
pub(super) type Exchange = dyn Fn(u64, &[u8], &mut [u8]) -> Result<(), String> + Send + Sync;

pub(super) struct CpuSum {
    rank: usize,
    world_size: usize,
    exchange: Box<Exchange>,
    /// Tags each sum, so that ranks which evaluated theirs in different orders would fail.
    num_built: AtomicU64,
}

impl CpuSum {
    pub(super) fn new(rank: usize, world_size: usize, exchange: Box<Exchange>) -> Self {
        Self { rank, world_size, exchange, num_built: AtomicU64::new(0) }
    }

    /// `term` is a float32 matrix.
    pub(super) fn build(&'static self, term: &Array) -> Result<Array> {
        let tag = self.num_built.fetch_add(1, Ordering::Relaxed);
        ffi::single_kernel(&[term], ffi::matrix_shape(term), move |inputs, sum| {
            let _waiting = kernel_clock::pause();
            if let Err(reason) = self.run(tag, inputs[0], sum) {
                sum.fill(0.0);
                ffi::report_kernel_failure(reason);
            }
        })
    }

    /// Every rank gets the same bits, or their routers could choose different experts.
    fn run(&self, tag: u64, term: &[f32], sum: &mut [f32]) -> Result<(), String> {
        let Self { rank, world_size, .. } = *self;
        if world_size == 2 {
            // As many bytes as below, in one hop.
            (self.exchange)(tag, cast_slice(term), cast_slice_mut(sum))?;
            add(sum, term);
            return Ok(());
        }
        // A reduce-scatter, and then an all-gather.
        sum.copy_from_slice(term);
        let part_of_hop = |hop: usize| {
            let index = (rank + 2 * world_size - hop) % world_size;
            term.len() * index / world_size..term.len() * (index + 1) / world_size
        };
        let mut buffer = vec![0.0; term.len().div_ceil(world_size)];
        for hop in 0..2 * (world_size - 1) {
            let (sent, received) = (part_of_hop(hop), part_of_hop(hop + 1));
            let buffer = &mut buffer[..received.len()];
            (self.exchange)(tag, cast_slice(&sum[sent]), cast_slice_mut(buffer))?;
            if hop < world_size - 1 {
                add(&mut sum[received], buffer);
            } else {
                sum[received].copy_from_slice(buffer);
            }
        }
        Ok(())
    }
}

fn add(sum: &mut [f32], term: &[f32]) {
    for (sum, term) in sum.iter_mut().zip(term) {
        *sum += term;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Mutex, mpsc};
    use std::thread;

    use super::*;

    /// What each rank makes of the sum.
    fn sums(terms: &[Vec<f32>]) -> Vec<Vec<f32>> {
        let (mut senders, receivers): (Vec<_>, Vec<_>) =
            terms.iter().map(|_| mpsc::channel::<Vec<u8>>()).unzip();
        senders.rotate_left(1);
        thread::scope(|scope| {
            let mut ranks = Vec::new();
            for (rank, (to_next, from_previous)) in senders.into_iter().zip(receivers).enumerate() {
                let from_previous = Mutex::new(from_previous);
                let exchange = move |_, outgoing: &[u8], incoming: &mut [u8]| {
                    to_next.send(outgoing.to_vec()).unwrap();
                    incoming.copy_from_slice(&from_previous.lock().unwrap().recv().unwrap());
                    Ok(())
                };
                ranks.push(scope.spawn(move || {
                    let mut sum = vec![f32::NAN; terms[rank].len()];
                    let all_reduce = CpuSum::new(rank, terms.len(), Box::new(exchange));
                    all_reduce.run(0, &terms[rank], &mut sum).unwrap();
                    sum
                }));
            }
            ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
        })
    }

    #[test]
    fn every_rank_gets_the_same_bits_whatever_the_length() {
        for world_size in 2..=5 {
            for length in [1, 2, 3, 7, 64, 101] {
                let value = |rank: usize, at: usize| ((31 * rank + at) as f32).sin();
                let term = |rank| (0..length).map(|at| value(rank, at)).collect();
                let sums = sums(&(0..world_size).map(term).collect::<Vec<_>>());
                assert!(sums.iter().all(|sum| *sum == sums[0]));
                for (at, found) in sums[0].iter().enumerate() {
                    let expected: f32 = (0..world_size).map(|rank| value(rank, at)).sum();
                    assert!((found - expected).abs() < 1e-5, "{world_size} ranks, at {at}");
                }
            }
        }
    }
}
