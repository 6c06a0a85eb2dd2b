//! The sources of drafts that an instance would load, and the memory that they take. They only
//! add speed, so no placement is refused for them.

use exo_types::{DraftHeadProfile, DraftModelProfile, ModelCard, Sharding};

use super::model::{Model, ROOMY_CONTEXT, Share, cache_bytes};
use super::pool::Member;

/// What a node reports of its draft model.
pub fn draft_model_profile(card: &ModelCard) -> DraftModelProfile {
    let profile = card.profile_or_estimate();
    let active: u64 = profile.layers.iter().map(|layer| layer.active_bytes).sum();
    let layers: u64 = profile.layers.iter().map(|layer| layer.bytes).sum();
    let growing =
        profile.layers.iter().filter(|it| it.window.is_none() || it.windowed_bytes_per_token > 0);
    DraftModelProfile {
        vocab_size: profile.vocab_size,
        layers: profile.layers.len() as u32,
        bytes: layers + profile.embedding_bytes + profile.head_bytes - profile.tied_bytes,
        active_bytes: active + profile.head_bytes,
        kv_bytes_per_token: growing.map(|layer| layer.kv_bytes_per_token).sum(),
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Drafters {
    /// On rank 0.
    pub model: Option<DraftModelProfile>,
    /// The checkpoint's multi-token-prediction head, on `head_rank`.
    pub head: Option<DraftHeadProfile>,
    head_rank: usize,
}

impl Drafters {
    /// Those that these ranks would load if they had the room.
    pub fn wanted(model: &Model, members: &[&Member<'_>], sharding: Sharding) -> Self {
        if !members[0].speculates || model.card.pools() || model.image.is_some() {
            return Self::default();
        }
        let is_tensor = sharding == Sharding::Tensor && members.len() > 1;
        let head_rank = if is_tensor { 0 } else { members.len() - 1 };
        // No tensor rank has the whole of a layer's cache for a head to read.
        let can_run = |head: &DraftHeadProfile| {
            members[head_rank].speculates && !(is_tensor && head.reads_layer.is_some())
        };
        let suits = |draft: &DraftModelProfile| {
            // A model does not draft for itself.
            let is_another = draft.bytes != model.weights(&model.whole());
            draft.vocab_size > 0 && draft.vocab_size == model.profile.vocab_size && is_another
        };
        Self {
            model: members[0].draft_model.filter(suits),
            head: model.profile.draft_head.filter(can_run),
            head_rank,
        }
    }

    /// Those that fit beside these shares with a roomy context. The head has the first claim.
    pub fn loaded(model: &Model, members: &[&Member<'_>], shares: &[Share]) -> Self {
        let wanted = Self::wanted(model, members, shares[0].sharding());
        let context = model.context_up_to(ROOMY_CONTEXT);
        let fit = |drafters: Self, rank: usize| {
            drafters.fit(model, rank, &shares[rank], context, members[rank].budget)
        };
        let mut loaded = Self { model: None, ..wanted };
        loaded.head = loaded.head.filter(|_| fit(loaded, loaded.head_rank));
        loaded.model = wanted.model.filter(|_| fit(Self { model: wanted.model, ..loaded }, 0));
        loaded
    }

    /// What to make room for, best first: all of these, the head alone, and none.
    pub fn fallbacks(self) -> Vec<Self> {
        let head_alone = Self { model: None, ..self };
        let mut choices = vec![self, head_alone, Self { head: None, ..head_alone }];
        choices.dedup();
        choices
    }

    /// Whether a rank can hold its share and its drafters.
    pub fn fit(
        &self,
        model: &Model,
        rank: usize,
        share: &Share,
        context: u32,
        budget: u64,
    ) -> bool {
        let read_layer = self.head_on(rank).and_then(|head| head.reads_layer);
        read_layer.is_none_or(|layer| model.layers(share).start <= layer)
            && model.need(share, context).saturating_add(self.bytes(rank, context)) <= budget
    }

    /// What they add to a rank's memory.
    pub fn bytes(&self, rank: usize, context: u32) -> u64 {
        let head = self.head_on(rank).map_or(0, |head| {
            let embedding = if rank == 0 { 0 } else { head.embedding_bytes };
            head.layer.bytes + embedding + cache_bytes(&head.layer, context)
        });
        let draft = self.model.filter(|_| rank == 0).map_or(0, |draft| {
            let cache = draft.kv_bytes_per_token.saturating_mul(u64::from(context));
            // A runner loads a draft model only if as much memory again is left for caches.
            draft.bytes.saturating_add(cache.max(draft.bytes))
        });
        draft.saturating_add(head)
    }

    fn head_on(&self, rank: usize) -> Option<&DraftHeadProfile> {
        self.head.as_ref().filter(|_| rank == self.head_rank)
    }
}
