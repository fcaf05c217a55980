//! Which pages may have a key: 8 bytes for each held work.

use super::PageNo;
use crate::{
    coordinator::store::sharded::{Shard, Sharded},
    protocol::Key,
};

const PREFIX_BYTES: usize = 6;

/// Of each key it has the four bytes that follow its shard's two. A page has an entry for each of
/// its works, even if two of those begin alike.
#[derive(Clone, Default)]
pub(super) struct Keys(Sharded<(u32, PageNo)>);

impl Keys {
    pub fn insert(&mut self, key: &Key, page: PageNo) {
        self.0.insert(Shard::of(key), self.position(key, page), (middle(key), page));
    }

    /// For an entry that is there.
    pub fn remove(&mut self, key: &Key, page: PageNo) {
        self.0.remove(Shard::of(key), self.position(key, page));
    }

    pub fn prefetch(&self, key: &Key) {
        self.0.prefetch(key, |(middle, _)| *middle);
    }

    pub fn pages_with(&self, key: &Key) -> impl Iterator<Item = PageNo> + use<'_> {
        let (onward, wanted) =
            (&self.0.shard(Shard::of(key))[self.position(key, 0)..], middle(key));
        onward.iter().take_while(move |(found, _)| *found == wanted).map(|(_, page)| *page)
    }

    /// How the keys begin, in order, from this key's own beginning on. The rest of each is zeros.
    pub fn prefixes_from(&self, key: &Key) -> impl Iterator<Item = Key> + use<'_> {
        let first = prefix(key);
        let all = self.0.shards_from(Shard::of(key)).flat_map(|(shard, entries)| {
            entries.chunk_by(|one, other| one.0 == other.0).map(move |alike| {
                let mut key = Key::MIN;
                key.0[..2].copy_from_slice(&(shard.number() as u16).to_be_bytes());
                key.0[2..PREFIX_BYTES].copy_from_slice(&alike[0].0.to_be_bytes());
                key
            })
        });
        all.skip_while(move |found| *found < first)
    }

    fn position(&self, key: &Key, page: PageNo) -> usize {
        self.0.position(key, |entry| *entry < (middle(key), page))
    }
}

/// As much of a key as is kept here. The rest is zeros.
pub(super) fn prefix(key: &Key) -> Key {
    Key(std::array::from_fn(|at| if at < PREFIX_BYTES { key.0[at] } else { 0 }))
}

fn middle(key: &Key) -> u32 {
    u32::from_be_bytes([key.0[2], key.0[3], key.0[4], key.0[5]])
}
