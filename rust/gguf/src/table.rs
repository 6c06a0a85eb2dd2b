//! A tensor as MLX would store it, computed while it is read, so that no copy is ever held.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;

use half::{bf16, f16};

use crate::blocks::{self, Group, Nested};
use crate::header::Tensor;
use crate::tensor_type::{GROUP, TensorType};

/// How much of the file a thread repacks at a time.
const PIECE_BYTES: usize = 512 << 10;
const MAX_THREADS: usize = 8;
/// MXFP4's exponent that stands for no number.
const NAN_EXPONENT: u8 = 0xff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    F16,
    Bf16,
}

impl Half {
    /// The nearest value, and its bytes.
    #[inline(always)]
    fn round(self, value: f32) -> (f32, [u8; 2]) {
        match self {
            Self::F16 => (f16::from_f32(value).to_f32(), f16::from_f32(value).to_le_bytes()),
            Self::Bf16 => (bf16::from_f32(value).to_f32(), bf16::from_f32(value).to_le_bytes()),
        }
    }
}

/// What to make of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Floats, as they are.
    Stored,
    /// Floats, in another type.
    Cast(Half),
    /// The logarithms of negated F32 values.
    LogOfNegated,
    /// F32 values, less one.
    LessOne,
    /// [`TensorType::bits`] for each weight, packed from the least significant.
    Codes,
    /// One for each group, such that a weight is `code * scale + bias`.
    Scales(Half),
    Biases(Half),
    /// MXFP4's scales, a byte for each group.
    Exponents,
    /// As `Codes`, but the file's own, of [`TensorType::nested_bits`].
    NestedCodes,
    /// Eight bytes for each group of those: its block's scale and offset in float16, and for each
    /// half of the group the two integers that multiply them. A signed one is stored from zero up.
    NestedFactors,
}

/// Heads that a file lists member by member, and that are wanted group by group. Sizes are in
/// weights, and those of a quantised tensor are multiples of [`GROUP`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadOrder {
    /// What precedes the heads. The tensor repeats this and the heads a whole number of times.
    pub before: usize,
    pub head: usize,
    pub groups: usize,
    pub members: usize,
}

impl HeadOrder {
    /// Whether the tensor can be put in this order.
    pub fn fits(self, tensor: &Tensor) -> bool {
        let step = tensor.kind.block_weights().min(GROUP);
        let heads = self.head.saturating_mul(self.groups).saturating_mul(self.members);
        heads > 0
            && weights(tensor).is_multiple_of(heads.saturating_add(self.before))
            && self.before.is_multiple_of(step)
            && self.head.is_multiple_of(step)
    }

    fn apply(self, bytes: &mut [u8], weights: usize) {
        let total = bytes.len() as u128;
        let in_bytes = |count: usize| (count as u128 * total / weights as u128) as usize;
        let (before, head) = (in_bytes(self.before), in_bytes(self.head));
        for period in bytes.chunks_exact_mut(before + head * self.groups * self.members) {
            let listed = period[before..].to_vec();
            for (at, wanted) in period[before..].chunks_exact_mut(head).enumerate() {
                let place = at % self.members * self.groups + at / self.members;
                wanted.copy_from_slice(&listed[place * head..][..head]);
            }
        }
    }
}

fn weights(tensor: &Tensor) -> usize {
    tensor.shape.iter().product()
}

/// One of the arrays that stand for a tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub tensor: Tensor,
    /// Must suit the tensor's type.
    pub part: Part,
    /// Must [fit](HeadOrder::fits) the tensor.
    pub order: Option<HeadOrder>,
}

impl Table {
    /// In bytes.
    pub fn size(&self) -> usize {
        weights(&self.tensor) / self.tensor.kind.block_weights() * self.bytes_per_block()
    }

    /// `path` is the file that has the tensor.
    pub fn open(&self, path: &Path) -> io::Result<TableReader> {
        let file = File::open(path)?;
        let mut reader = TableReader { table: self.clone(), file, position: 0, reordered: None };
        if let Some(order) = self.order {
            let mut bytes = vec![0; self.size()];
            reader.read_exact(&mut bytes)?;
            order.apply(&mut bytes, weights(&self.tensor));
            (reader.position, reader.reordered) = (0, Some(bytes));
        }
        Ok(reader)
    }

    fn bytes_per_block(&self) -> usize {
        let kind = self.tensor.kind;
        let groups = kind.block_weights() / GROUP;
        match self.part {
            Part::Stored | Part::LogOfNegated | Part::LessOne => kind.block_bytes(),
            Part::Cast(_) => 2,
            Part::Codes => kind.block_weights() * kind.bits().expect("a quantised type") / 8,
            Part::Scales(_) | Part::Biases(_) => 2 * groups,
            Part::Exponents => groups,
            Part::NestedCodes => 4 * groups * kind.nested_bits().expect("a nested type"),
            Part::NestedFactors => 8 * groups,
        }
    }

    /// Fills `output` from the blocks that start at number `first`.
    fn fill(&self, file: &File, first: usize, output: &mut [u8]) -> io::Result<()> {
        let block_bytes = self.tensor.kind.block_bytes();
        let mut source = vec![0; output.len() / self.bytes_per_block() * block_bytes];
        file.read_exact_at(&mut source, self.tensor.bytes.start + (first * block_bytes) as u64)?;
        if self.convert(&source, output) {
            return Ok(());
        }
        let name = &self.tensor.name;
        let message = format!("tensor {name} is damaged: it has values that are out of range");
        Err(io::Error::new(ErrorKind::InvalidData, message))
    }

    /// False if a result is not finite.
    fn convert(&self, source: &[u8], output: &mut [u8]) -> bool {
        let halves = || source.as_chunks().0.iter().copied();
        match self.tensor.kind {
            TensorType::F32 => {
                self.floats(source.as_chunks().0.iter().copied().map(f32::from_le_bytes), output)
            }
            TensorType::F16 => self.floats(halves().map(f16::from_le_bytes).map(f32::from), output),
            TensorType::BF16 => {
                self.floats(halves().map(bf16::from_le_bytes).map(f32::from), output)
            }
            TensorType::Q4_0 => self.affine::<4>(source, output, blocks::q4_0),
            TensorType::Q4_1 => self.affine::<4>(source, output, blocks::q4_1),
            TensorType::Q5_0 => self.affine::<5>(source, output, blocks::q5_0),
            TensorType::Q5_1 => self.affine::<5>(source, output, blocks::q5_1),
            TensorType::Q8_0 => self.affine::<8>(source, output, blocks::q8_0),
            TensorType::Q2_K => self.nested::<2, 4>(source, output, blocks::q2_k),
            TensorType::Q3_K => self.nested::<3, 5>(source, output, blocks::q3_k),
            TensorType::Q4_K => self.nested::<4, 4>(source, output, blocks::q4_k),
            TensorType::Q5_K => self.nested::<5, 5>(source, output, blocks::q5_k),
            TensorType::Q6_K => self.nested::<6, 8>(source, output, blocks::q6_k),
            TensorType::IQ4_NL => self.affine::<8>(source, output, blocks::iq4_nl),
            TensorType::IQ4_XS => self.nested::<4, 8>(source, output, blocks::iq4_xs),
            TensorType::MXFP4 => self.mxfp4(source, output),
        }
    }

    fn floats(&self, values: impl Iterator<Item = f32>, output: &mut [u8]) -> bool {
        match self.part {
            Part::Cast(half) => write_halves(half, values, output),
            Part::LessOne => values.zip(output.as_chunks_mut().0).all(|(value, bytes)| {
                *bytes = (value - 1.0).to_le_bytes();
                value.is_finite()
            }),
            _ => values.zip(output.as_chunks_mut().0).all(|(value, bytes)| {
                *bytes = (-value).ln().to_le_bytes();
                value <= 0.0
            }),
        }
    }

    /// Each group's block, and its number in that.
    #[inline(always)]
    fn places<'a>(&self, source: &'a [u8]) -> impl Iterator<Item = (&'a [u8], usize)> + use<'a> {
        let groups = self.tensor.kind.block_weights() / GROUP;
        let blocks = source.chunks_exact(self.tensor.kind.block_bytes());
        blocks.flat_map(move |block| (0..groups).map(move |index| (block, index)))
    }

    /// Codes have `BITS` in the file, and `FLAT_BITS` for MLX.
    fn nested<const BITS: usize, const FLAT_BITS: usize>(
        &self,
        source: &[u8],
        output: &mut [u8],
        group: impl Fn(&[u8], usize) -> Nested,
    ) -> bool {
        let (places, kind) = (self.places(source), self.tensor.kind);
        match self.part {
            Part::NestedCodes => {
                for ((block, index), bytes) in places.zip(output.chunks_exact_mut(4 * BITS)) {
                    pack::<BITS>(&group(block, index).codes, bytes);
                }
                true
            }
            Part::NestedFactors => places
                .zip(output.as_chunks_mut().0)
                .all(|((block, index), bytes)| group(block, index).write_factors(bytes)),
            _ => self.affine::<FLAT_BITS>(
                source,
                output,
                #[inline(always)]
                |block, index| group(block, index).flattened(kind),
            ),
        }
    }

    /// Each part has a loop of its own, so that the compiler drops the work for the other two.
    fn affine<const BITS: usize>(
        &self,
        source: &[u8],
        output: &mut [u8],
        group: impl Fn(&[u8], usize) -> Group,
    ) -> bool {
        let places = self.places(source);
        match self.part {
            Part::Scales(half) => {
                write_halves(half, places.map(|(block, index)| group(block, index).scale), output)
            }
            Part::Biases(half) => {
                // From the rounded scale, so that the code for 0 still gives exactly that.
                let bias = |Group { zero, scale, offset, .. }| {
                    offset - f32::from(zero) * half.round(scale).0
                };
                write_halves(half, places.map(|(block, index)| bias(group(block, index))), output)
            }
            _ => {
                for ((block, index), bytes) in places.zip(output.chunks_exact_mut(4 * BITS)) {
                    pack::<BITS>(&group(block, index).codes, bytes);
                }
                true
            }
        }
    }

    fn mxfp4(&self, source: &[u8], output: &mut [u8]) -> bool {
        let blocks = source.chunks_exact(self.tensor.kind.block_bytes());
        for (block, bytes) in blocks.zip(output.chunks_exact_mut(self.bytes_per_block())) {
            match self.part {
                Part::Exponents => bytes[0] = block[0],
                _ => pack::<4>(&blocks::nibbles(&block[1..]), bytes),
            }
        }
        self.part != Part::Exponents || !output.contains(&NAN_EXPONENT)
    }
}

/// False if one is not finite.
#[inline(always)]
fn write_halves(half: Half, values: impl Iterator<Item = f32>, output: &mut [u8]) -> bool {
    values.zip(output.as_chunks_mut().0).all(|(value, bytes)| {
        let rounded;
        (rounded, *bytes) = half.round(value);
        rounded.is_finite()
    })
}

/// Eight codes fill `BITS` bytes.
#[inline(always)]
fn pack<const BITS: usize>(codes: &[u8; GROUP], output: &mut [u8]) {
    for (codes, bytes) in codes.as_chunks().0.iter().zip(output.as_chunks_mut::<BITS>().0) {
        let mut stream = u64::from_le_bytes(*codes);
        // Closes the gaps between neighbouring codes, then between pairs, then between fours.
        for (count, lower) in [(1, 0x00ff_00ff_00ff_00ff), (2, 0xffff_0000_ffff), (4, 0xffff_ffff)]
        {
            stream = (stream & lower) | ((stream & !lower) >> (count * (8 - BITS)));
        }
        bytes.copy_from_slice(&stream.to_le_bytes()[..BITS]);
    }
}

/// The bytes of a [`Table`].
pub struct TableReader {
    table: Table,
    file: File,
    position: usize,
    /// All of a table that has a [`HeadOrder`]. No large tensor has one.
    reordered: Option<Vec<u8>>,
}

impl TableReader {
    /// Fills `output` with whole blocks, from number `first` on.
    fn fill(&self, first: usize, output: &mut [u8]) -> io::Result<()> {
        let Self { table, file, .. } = self;
        let blocks = self.blocks_per_piece();
        let mut pieces = output.chunks_mut(blocks * table.bytes_per_block());
        let Some(own) = pieces.next() else { return Ok(()) };
        thread::scope(|scope| {
            let spawn = |(piece, number)| {
                let fill = move || table.fill(file, first + number * blocks, piece);
                thread::Builder::new().spawn_scoped(scope, fill)
            };
            let others = pieces.zip(1usize..).map(spawn).collect::<io::Result<Vec<_>>>()?;
            table.fill(file, first, own)?;
            others.into_iter().try_for_each(|other| other.join().expect("repacking cannot panic"))
        })
    }

    fn blocks_per_piece(&self) -> usize {
        PIECE_BYTES / self.table.tensor.kind.block_bytes()
    }
}

impl Read for TableReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let position = self.position;
        let mut length = buffer.len().min(self.table.size().saturating_sub(position));
        if length == 0 {
            return Ok(0);
        }
        if let Some(bytes) = &self.reordered {
            buffer[..length].copy_from_slice(&bytes[position..][..length]);
        } else if self.table.part == Part::Stored {
            let start = self.table.tensor.bytes.start + position as u64;
            length = self.file.read_at(&mut buffer[..length], start)?;
        } else {
            let unit = self.table.bytes_per_block();
            let skipped = position % unit;
            length = length.min(MAX_THREADS * self.blocks_per_piece() * unit - skipped);
            let mut whole = vec![0; (skipped + length).next_multiple_of(unit)];
            self.fill(position / unit, &mut whole)?;
            buffer[..length].copy_from_slice(&whole[skipped..][..length]);
        }
        self.position += length;
        Ok(length)
    }
}

impl Seek for TableReader {
    fn seek(&mut self, target: SeekFrom) -> io::Result<u64> {
        let position = match target {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => (self.position as u64).checked_add_signed(offset),
            SeekFrom::End(offset) => (self.table.size() as u64).checked_add_signed(offset),
        };
        let position = position.ok_or(ErrorKind::InvalidInput)?;
        self.position = position as usize;
        Ok(position)
    }
}
