//! A cache from a name to a number, in front of a sorted map.
//!
//! Searching a sorted map of names misses the processor's cache at every step. A hash map in its
//! place would have no order, and would stop the leader while it grows.

const SLOTS_PER_NAME: usize = 4;
const MAX_SLOTS: usize = 1 << 18;
const NONE: u32 = u32::MAX;

/// Names can share a slot, so check that a number is the right one.
#[derive(Clone, Default)]
pub(super) struct Hints(Vec<u32>);

impl Hints {
    pub fn get(&self, name: &str) -> Option<u32> {
        self.0.get(self.slot(name)).copied().filter(|number| *number != NONE)
    }

    /// `names` is about how many there are in all.
    pub fn set(&mut self, name: &str, number: Option<u32>, names: usize) {
        let slots = (SLOTS_PER_NAME * names).next_power_of_two().min(MAX_SLOTS);
        if self.0.len() < slots {
            self.0 = vec![NONE; slots];
        }
        let slot = self.slot(name);
        self.0[slot] = number.unwrap_or(NONE);
    }

    fn slot(&self, name: &str) -> usize {
        crc32fast::hash(name.as_bytes()) as usize & self.0.len().saturating_sub(1)
    }
}
