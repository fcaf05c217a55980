//! Entries sorted by a work's key, in a fixed number of short shards.
//!
//! A hash map would stop the world to grow, leave up to half its memory empty, and have no order
//! for a sweep to follow. Keys are hashes already, so their first bits spread them evenly.

use crate::protocol::Key;

const BLOCKS: usize = 256;
const SHARDS_PER_BLOCK: usize = 256;

/// The keys that begin alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Shard(u16);

/// Blocks are built when first used, so that a small table is cheap.
#[derive(Clone)]
pub(super) struct Sharded<T>(Vec<Vec<Vec<T>>>);

impl Shard {
    pub const COUNT: usize = BLOCKS * SHARDS_PER_BLOCK;

    pub fn of(key: &Key) -> Shard {
        Shard(u16::from_be_bytes([key.0[0], key.0[1]]))
    }

    pub fn all() -> impl Iterator<Item = Shard> {
        (0..=u16::MAX).map(Shard)
    }

    pub fn number(self) -> usize {
        self.0.into()
    }

    fn place(self) -> (usize, usize) {
        (self.number() / SHARDS_PER_BLOCK, self.number() % SHARDS_PER_BLOCK)
    }
}

impl<T> Default for Sharded<T> {
    fn default() -> Sharded<T> {
        Sharded(std::iter::repeat_with(Vec::new).take(BLOCKS).collect())
    }
}

impl<T> Sharded<T> {
    pub fn shard(&self, shard: Shard) -> &[T] {
        let (block, shard) = shard.place();
        self.0[block].get(shard).map_or(&[], Vec::as_slice)
    }

    pub fn shard_mut(&mut self, shard: Shard) -> &mut Vec<T> {
        let (block, shard) = shard.place();
        self.0[block].resize_with(SHARDS_PER_BLOCK, Vec::new);
        &mut self.0[block][shard]
    }

    /// This shard and all later ones, less those that are empty.
    pub fn shards_from(&self, first: Shard) -> impl Iterator<Item = (Shard, &[T])> {
        let blocks = self.0.iter().enumerate().skip(first.place().0);
        let shards = blocks.flat_map(|(block, shards)| {
            (block * SHARDS_PER_BLOCK..).zip(shards).filter(|(_, entries)| !entries.is_empty())
        });
        let shards = shards.map(|(number, entries)| (Shard(number as u16), entries.as_slice()));
        shards.skip_while(move |(shard, _)| *shard < first)
    }

    /// The first place in the key's shard whose entry is not before it. It is what a binary search
    /// gives, with fewer cache misses.
    pub fn position(&self, key: &Key, is_before: impl Fn(&T) -> bool) -> usize {
        let entries = self.shard(Shard::of(key));
        let mut at = guess(entries.len(), key);
        while at > 0 && !is_before(&entries[at - 1]) {
            at -= 1;
        }
        while at < entries.len() && is_before(&entries[at]) {
            at += 1;
        }
        at
    }

    /// Starts bringing the entries near a key into the processor's cache.
    pub fn prefetch(&self, key: &Key, read: impl Fn(&T) -> u32) {
        let entries = self.shard(Shard::of(key));
        let at = guess(entries.len(), key);
        for near in [at.wrapping_sub(1), at, at + 1] {
            std::hint::black_box(entries.get(near).map(&read));
        }
    }

    pub fn insert(&mut self, shard: Shard, at: usize, entry: T) {
        let entries = self.shard_mut(shard);
        if entries.len() == entries.capacity() {
            // Doubling would leave a quarter of all memory unused.
            entries.reserve_exact(2 + entries.len() / 16);
        }
        entries.insert(at, entry);
    }

    pub fn remove(&mut self, shard: Shard, at: usize) -> T {
        let entries = self.shard_mut(shard);
        let entry = entries.remove(at);
        if entries.len() <= entries.capacity() / 2 {
            entries.shrink_to_fit();
        }
        entry
    }
}

/// The key's next bits say nearly where in its shard it is.
fn guess(len: usize, key: &Key) -> usize {
    (usize::from(u16::from_be_bytes([key.0[2], key.0[3]])) * len) >> 16
}
