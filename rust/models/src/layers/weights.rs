//! What a layer loads from.

use std::fmt::Display;
use std::ops::Deref;
use std::rc::Rc;

use exo_checkpoint::RopeConfig;

use super::rope::RopeCache;
use crate::error::Result;
use crate::load::{Loader, Tensors};
use crate::ops::{Ops, Rope};

/// Lasts while one model or tower loads.
pub(crate) struct LoadContext {
    pub(crate) loader: Loader,
    pub(crate) ops: Box<dyn Ops>,
    ropes: RopeCache,
}

impl LoadContext {
    pub(crate) fn new(mut loader: Loader, ops: Box<dyn Ops>) -> Self {
        loader.takes_nested = ops.takes_nested();
        Self { loader, ops, ropes: RopeCache::default() }
    }

    pub(crate) fn root(&self) -> Weights<'_> {
        Weights { tensors: self.loader.root(), ops: &*self.ops, ropes: &self.ropes }
    }
}

/// The tensors under one prefix, with the back end that turns them into operations.
#[derive(Clone)]
pub(crate) struct Weights<'a> {
    tensors: Tensors<'a>,
    pub(crate) ops: &'a dyn Ops,
    ropes: &'a RopeCache,
}

impl Weights<'_> {
    pub(crate) fn at(&self, name: impl Display) -> Self {
        Self { tensors: self.tensors.at(name), ..*self }
    }

    /// The language model, without its head.
    pub(crate) fn text(&self) -> Self {
        Self { tensors: self.tensors.text(), ..*self }
    }

    pub(crate) fn layer(&self, index: usize) -> Self {
        self.text().at("layers").at(index)
    }

    /// The same one for all layers that rotate alike.
    pub(crate) fn rope(&self, config: RopeConfig) -> Result<Rc<Rope>> {
        self.ropes.get(config)
    }
}

impl<'a> Deref for Weights<'a> {
    type Target = Tensors<'a>;

    fn deref(&self) -> &Tensors<'a> {
        &self.tensors
    }
}
