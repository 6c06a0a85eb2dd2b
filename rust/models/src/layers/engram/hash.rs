//! From n-grams to rows of a table. The checkpoint does not have the hashes' multipliers: they are
//! what NumPy's default generator draws from a seed that follows from the layer's number.

use exo_checkpoint::EngramConfig;

const SEED_PER_LAYER: u32 = 10007;

pub(super) struct NgramHashes {
    /// For a token, and then for each one before it.
    multipliers: Vec<u64>,
    /// The modulus and the first row of each hash, by the n-gram's size and then by head.
    buckets: Vec<(u64, u64)>,
    num_heads: usize,
}

impl NgramHashes {
    pub(super) fn new(config: &EngramConfig) -> Self {
        let (mut buckets, mut first_row) = (Vec::new(), 0);
        for modulus in config.moduli() {
            buckets.push((modulus as u64, first_row));
            first_row += modulus as u64;
        }
        let multipliers = multipliers(config.layer, config.compressed_vocab_size);
        let multipliers = multipliers.take(config.max_ngram_size).collect();
        Self { multipliers, buckets, num_heads: config.num_heads }
    }

    /// Appends the rows of each token of `text` that has all of its longest n-gram in it.
    pub(super) fn push_rows(&self, text: &[u32], rows: &mut Vec<usize>) {
        for ngram in text.windows(self.multipliers.len()) {
            let term = |back: usize| {
                u64::from(ngram[ngram.len() - 1 - back]).wrapping_mul(self.multipliers[back])
            };
            let mut hash = term(0);
            for (back, heads) in (1..).zip(self.buckets.chunks(self.num_heads)) {
                hash ^= term(back);
                rows.extend(heads.iter().map(|(modulus, first)| (first + hash % modulus) as usize));
            }
        }
    }
}

/// Odd, and small enough that a product with any of `vocab_size` tokens fits an `i64`.
fn multipliers(layer: usize, vocab_size: usize) -> impl Iterator<Item = u64> {
    let bound = i64::MAX as u64 / vocab_size as u64 / 2;
    let mut generator = Pcg64::seeded(SEED_PER_LAYER * layer as u32);
    std::iter::repeat_with(move || 2 * generator.below(bound) + 1)
}

/// PCG XSL RR 128/64.
struct Pcg64 {
    state: u128,
    increment: u128,
}

impl Pcg64 {
    const MULTIPLIER: u128 = 0x2360_ed05_1fc6_5da4_4385_df64_9fcc_f645;

    fn seeded(seed: u32) -> Self {
        let words = seed_sequence(seed).map(u128::from);
        // The low word of each half comes first, but the high half does.
        let [start, stream] = [0, 4]
            .map(|at| words[at + 1] << 96 | words[at] << 64 | words[at + 3] << 32 | words[at + 2]);
        let increment = stream << 1 | 1;
        let mut generator = Self { state: start.wrapping_add(increment), increment };
        generator.draw();
        generator
    }

    fn draw(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(Self::MULTIPLIER).wrapping_add(self.increment);
        ((self.state >> 64) as u64 ^ self.state as u64).rotate_right((self.state >> 122) as u32)
    }

    /// By Lemire's method, as NumPy draws for a bound of more than 32 bits.
    fn below(&mut self, bound: u64) -> u64 {
        loop {
            let product = u128::from(self.draw()) * u128::from(bound);
            if product as u64 >= bound.wrapping_neg() % bound {
                return (product >> 64) as u64;
            }
        }
    }
}

/// O'Neill's `seed_seq_fe` with a pool of four words, which is NumPy's `SeedSequence`.
fn seed_sequence(seed: u32) -> [u32; 8] {
    let fold = |word: u32| word ^ word >> 16;
    let hasher = |mut key: u32, factor: u32| {
        move |word: u32| {
            let keyed = word ^ key;
            key = key.wrapping_mul(factor);
            fold(keyed.wrapping_mul(key))
        }
    };
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed, 0, 0, 0].map(&mut hash);
    for from in 0..pool.len() {
        for to in (0..pool.len()).filter(|&to| to != from) {
            let taken = hash(pool[from]).wrapping_mul(0x4973_f715);
            pool[to] = fold(pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(taken));
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|at| hash(pool[at % pool.len()]))
}

#[cfg(test)]
mod tests {
    use super::multipliers;

    #[test]
    fn the_multipliers_are_those_of_the_published_model() {
        let of_layer = |layer| multipliers(layer, 99092).take(4).collect::<Vec<_>>();
        assert_eq!(of_layer(1), [76632096046245, 4839876093313, 35959672319349, 73987337458391]);
        assert_eq!(of_layer(14), [67716810739261, 51510806800915, 30921347202721, 82619226485591]);
    }
}
