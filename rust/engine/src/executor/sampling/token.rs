//! Sampled tokens, which the next step can use before the host has read them.

use std::cell::OnceCell;
use std::rc::Rc;

use exo_models::ffi::dim;
use mlx_rs::{Array, ops};

use crate::error::Result;

/// One step's tokens, which may still be computing.
pub(super) struct DeviceTokens {
    /// `[rows]` of `u32`. They are within the vocabulary even where the logits were not numbers.
    pub(super) array: Array,
    on_host: OnceCell<Vec<u32>>,
}

impl DeviceTokens {
    pub(super) fn new(array: Array) -> Self {
        Self { array, on_host: OnceCell::new() }
    }

    /// Waits for the device, unless the step has been waited for already.
    pub(super) fn read(&self) -> Result<&[u32]> {
        if self.on_host.get().is_none() {
            self.array.eval()?;
        }
        Ok(self.on_host.get_or_init(|| self.array.as_slice().to_vec()))
    }
}

#[derive(Clone)]
pub(super) enum Token {
    Known(u32),
    OnDevice { step: Rc<DeviceTokens>, row: usize },
}

impl Token {
    pub(super) fn read(&self) -> Result<u32> {
        match self {
            Self::Known(token) => Ok(*token),
            Self::OnDevice { step, row } => Ok(step.read()?[*row]),
        }
    }
}

/// `[tokens.len()]` of `u32`, in at most two operations. It takes none if the tokens are all known,
/// or are one step's in their order.
pub(super) fn to_array(tokens: &[Token]) -> Result<Array> {
    // The sources are laid end to end: each step's tokens, and then the known ones.
    let mut steps: Vec<(&Rc<DeviceTokens>, usize)> = Vec::new();
    let mut num_on_device = 0;
    for token in tokens {
        if let Token::OnDevice { step, .. } = token
            && !steps.iter().any(|(other, _)| Rc::ptr_eq(step, other))
        {
            steps.push((step, num_on_device));
            num_on_device += step.array.size();
        }
    }
    let mut known = Vec::new();
    let mut places = Vec::with_capacity(tokens.len());
    for token in tokens {
        let place = match token {
            Token::Known(token) => {
                known.push(*token);
                num_on_device + known.len() - 1
            }
            Token::OnDevice { step, row } => {
                let source = steps.iter().find(|(other, _)| Rc::ptr_eq(step, other));
                source.expect("every step was listed").1 + row
            }
        };
        places.push(place as u32);
    }
    let mut sources: Vec<_> = steps.iter().map(|(step, _)| step.array.clone()).collect();
    if !known.is_empty() {
        sources.push(Array::from_slice(&known, &[dim(known.len())]));
    }
    let all = ops::concatenate(&sources, 0)?;
    if places.iter().copied().eq(0..all.size() as u32) {
        return Ok(all);
    }
    Ok(all.take_along_axis(Array::from_slice(&places, &[dim(places.len())]), 0)?)
}
