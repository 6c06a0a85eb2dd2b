//! Divides a step into groups, and joins their results.

use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::MAX_BATCHED_ROWS;
use super::batcher::{Entrant, ListKey};
use super::group::Group;
use super::rows::Selection;
use super::sequence::SequenceKv;
use crate::cache::step::{Segment, Step};
use crate::error::Result;

pub(in crate::cache) struct Groups {
    groups: Vec<Group>,
    /// The step's rows among the groups' queries.
    order: Selection,
}

impl Groups {
    fn new(step: &mut Step, key: &ListKey) -> Result<Self> {
        let entrant = |segment: &mut Segment| Entrant {
            can_batch: segment.position > 0
                && segment.rows.len() <= MAX_BATCHED_ROWS
                && !segment.has_images(),
            kv: SequenceKv::of(segment.cache, &key.batcher),
        };
        let entrants: Vec<_> = step.segments.iter_mut().map(entrant).collect();
        // Layers that only read take the caches as they lie.
        if !step.is_reading {
            key.batcher.regroup(&entrants)?;
        }

        let places: Vec<_> = entrants.iter().map(|entrant| entrant.kv.batch()).collect();
        // For each segment, its first query among those of all groups.
        let mut starts = vec![None; places.len()];
        let (mut groups, mut num_queries) = (Vec::new(), 0);
        for (index, segment) in step.segments.iter().enumerate() {
            if starts[index].is_some() {
                continue;
            }
            let mut members = vec![(index, 0)];
            let group = if let Some((batch, _)) = &places[index] {
                let in_batch = |(index, place): (usize, &Option<(Rc<_>, usize)>)| {
                    let (home, sequence) = place.as_ref()?;
                    Rc::ptr_eq(home, batch).then_some((index, *sequence))
                };
                members = places.iter().enumerate().filter_map(in_batch).collect();
                let mut segments = vec![None; batch.members.len()];
                for &(index, sequence) in &members {
                    segments[sequence] = Some(&step.segments[index]);
                }
                Group::of_batch(Rc::clone(batch), &segments)
            } else {
                Group::alone(entrants[index].kv.clone(), index, segment)
            };
            for (index, sequence) in members {
                starts[index] = Some(num_queries + sequence * group.width);
            }
            num_queries += group.sequences() * group.width;
            groups.push(group);
        }
        let starts = step.segments.iter().zip(starts.into_iter().flatten());
        let order = starts.flat_map(|(segment, start)| start..start + segment.rows.len());
        Ok(Self { groups, order: Selection::new(order.collect()) })
    }
}

impl Step<'_> {
    /// Joins what `each` computes for a group's queries, as `[sequences * width, _]`, into the
    /// step's rows. `key` is any list of the layer.
    pub(crate) fn by_group(
        &mut self,
        key: &ListKey,
        mut each: impl FnMut(&Group, &Self) -> Result<Array>,
    ) -> Result<Array> {
        if self.groups.is_none() {
            self.groups = Some(Groups::new(self, key)?);
        }
        let Groups { groups, order } = self.groups.as_ref().expect("they were just made");
        let outputs = groups.iter().map(|group| each(group, self)).collect::<Result<Vec<_>>>()?;
        order.take(&ops::concatenate(&outputs, 0)?)
    }
}
