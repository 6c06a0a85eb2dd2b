//! One head's keys and values, packed once for queries that come a few at a time.

use super::{Block, KEYS, QUERIES, Scratch, pieces};
use crate::matrix::Layout;
use crate::pool::Disjoint;
use crate::{Attention, Cpu, Float};

pub struct PackedHead {
    attention: Attention<'static>,
    layout: Layout,
    blocks: Vec<Block>,
}

impl Cpu {
    /// Both are `[token][dimension]`. If it `rounds`, the operands of both products may keep as few
    /// as 13 bits, but are never rounded to bfloat16.
    pub fn pack_head(
        &self,
        attention: Attention<'static>,
        kv: [&[f32]; 2],
        rounds: bool,
    ) -> PackedHead {
        let Attention { heads, kv_heads, window, blocks, lookahead, sinks, .. } = attention;
        assert!(window.is_none() && blocks.is_none() && lookahead.is_none() && sinks.is_none());
        assert!(heads == 1 && kv_heads == 1 && attention.rotation.is_none());
        let layout =
            if rounds { self.rounded_layout(Float::F32) } else { Layout::Dense(Float::F32) };
        let tokens = 0..kv[0].len() / attention.head_dim;
        let mut blocks: Vec<_> = pieces(&tokens, KEYS).map(|rows| (rows, None)).collect();
        self.pool.for_chunks(&mut blocks, 1, |_, own| {
            let (rows, block) = &mut own[0];
            *block = Some(self.pack_block(&attention, layout, kv, 0, rows.clone()));
        });
        let blocks = blocks.into_iter().filter_map(|(_, block)| block).collect();
        PackedHead { attention, layout, blocks }
    }

    /// Every query sees every key. Both `queries` and `output` are `[row][dimension]`.
    pub fn attend_to_head(&self, head: &PackedHead, queries: &[f32], output: &mut [f32]) {
        let PackedHead { attention, layout, blocks } = head;
        let rows = queries.len() / attention.head_dim;
        assert_eq!(output.len(), rows * attention.v_head_dim);
        // Each thread gets as many tasks as the others.
        let count = rows.div_ceil(QUERIES).next_multiple_of(self.threads());
        let tasks: Vec<_> = pieces(&(0..rows), rows.div_ceil(count).next_multiple_of(8)).collect();
        let output = &Disjoint::new(output);
        self.pool.run_by_thread(tasks.len(), &|claims| {
            let scratch = &mut Scratch::default();
            for rows in claims.flat_map(|claimed| &tasks[claimed]) {
                scratch.take_head(attention, queries, [1, 0], rows.clone());
                self.scan_blocks(attention, *layout, blocks, scratch);
                scratch.write(attention, 0, rows.clone(), output);
            }
        });
    }
}
