//! Block-sparse attention: one node chooses the blocks, and attention skips the other pages.

use std::rc::Rc;
use std::sync::Arc;

use exo_checkpoint::BlockIndexerConfig;
use exo_kernels::{Attention, BlockIndexer, Cpu, KvPages, Sequence};
use mlx_rs::Array;

use super::attention::{CpuAttention, declare_pages, plain_attention, rotation};
use super::state::{BatchStates, SharedState};
use crate::cache::{StateKey, Step};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::{AttentionShape, BlockSparseAttentionOp, BlockSparseSpec, Rope};

pub(super) struct CpuBlockSparseAttention {
    cpu: Arc<Cpu>,
    attention: CpuAttention,
    indexer: BlockIndexer,
    index_shape: AttentionShape,
    rope: Option<Rc<Rope>>,
    index_keys: StateKey<SharedState<KvPages>>,
}

impl CpuBlockSparseAttention {
    pub(super) fn new(cpu: Arc<Cpu>, tensors: &Tensors, spec: BlockSparseSpec) -> Result<Self> {
        let (index_shape, name) = (spec.index_shape(), tensors.at(BlockSparseSpec::INDEX_KEYS));
        let BlockIndexerConfig { block_size, top_k, local_blocks, .. } = spec.indexer;
        Ok(Self {
            indexer: BlockIndexer { block_size, top_k, local_blocks },
            index_shape,
            rope: spec.attention.rope.clone(),
            index_keys: declare_pages(&cpu, &name, index_shape, 0..1, false),
            attention: CpuAttention::new(Arc::clone(&cpu), tensors, spec.attention)?,
            cpu,
        })
    }

    /// Appends the index keys, and gives [`exo_kernels::ChosenBlocks::blocks`].
    fn choose(&self, queries_and_keys: [&Array; 2], step: &mut Step) -> Result<Array> {
        let (cpu, indexer, shape) = (Arc::clone(&self.cpu), self.indexer, self.index_shape);
        let table = self.rope.as_ref().map(|rope| rope.table(step));
        let states = BatchStates::new(step, &self.index_keys);
        let output_shape = [step.rows(), shape.heads * indexer.top_k];
        ffi::single_kernel(&queries_and_keys, output_shape, move |inputs, chosen| {
            let index =
                Attention { rotation: table.as_ref().map(rotation), ..plain_attention(shape) };
            let mut locked = states.lock();
            let mut sequences: Vec<_> = locked
                .iter_mut()
                .map(|(rows, pages)| Sequence { rows: rows.clone(), pages })
                .collect();
            cpu.append(&index, inputs[1], &[], &mut sequences);
            cpu.choose_blocks(indexer, &index, inputs[0], &sequences, chosen);
        })
    }
}

impl BlockSparseAttentionOp for CpuBlockSparseAttention {
    fn forward(&self, inputs: [&Array; 3], index: [&Array; 2], step: &mut Step) -> Result<Array> {
        let ([queries, keys, values], chosen) = (inputs, self.choose(index, step)?);
        self.attention.attend(queries, Some([keys, values]), Some((self.indexer, &chosen)), step)
    }
}
