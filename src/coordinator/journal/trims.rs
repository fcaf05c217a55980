//! When a leader trims the synced tail, and when that needs a snapshot.
//!
//! The tail holds what the stream may not have on disk, and builds on what it does have. But the
//! broker's retention deletes old segments whether or not the new ones are on disk. So while the
//! stream wraps within the tail's time, the tail holds every row too.

use super::{Retention, writer::RECORD_BYTES};

/// Hosts that save power write a dirty page back after ten minutes. Only a light tail waits that
/// long by default, since a cold start reads all of it.
const LIGHT_TAIL_SECONDS: u32 = 660;

pub(crate) struct Trims {
    policy: Retention,
    /// These two count from the last trim.
    seconds: u32,
    tail_bytes: u64,
    /// How many more trims it takes to empty the tail.
    trims_left: u8,
    /// For the last two trims: what a reader then needed of the stream, and all written since.
    needed_bytes: [u64; 2],
    /// Whether the tail has a snapshot that will outlast all transactions before the next trim.
    has_snapshot: bool,
}

impl Trims {
    pub fn new(policy: Retention, needed_bytes: u64) -> Trims {
        let needed_bytes = [needed_bytes; 2];
        Trims {
            policy,
            seconds: 0,
            tail_bytes: 0,
            trims_left: 0,
            needed_bytes,
            has_snapshot: false,
        }
    }

    /// A second has passed. Returns whether a trim is due.
    pub fn tick(&mut self) -> bool {
        self.seconds = self.seconds.saturating_add(1);
        let is_light = self.tail_bytes < self.policy.light_tail_bytes;
        let due = self.policy.tail_seconds.max(if is_light { LIGHT_TAIL_SECONDS } else { 0 });
        self.trims_left > 0 && self.seconds >= due
    }

    pub fn on_append(&mut self, records: &[Vec<u8>]) {
        self.needed_bytes = self.needed_bytes.map(|bytes| bytes + weight(records));
    }

    pub fn on_sync(&mut self, messages: &[Vec<u8>], is_trimming: bool) {
        self.tail_bytes += weight(messages);
        self.trims_left = 2 + u8::from(is_trimming);
    }

    /// Whether this transaction is to have a snapshot. Retention drops whole segments, and
    /// transactions are in flight, so the first comes while an eighth of the stream is still to
    /// spare.
    pub fn takes_snapshot(&mut self, is_trimming: bool) -> bool {
        let is_wrapping =
            self.needed_bytes.iter().any(|it| *it > self.policy.journal_bytes / 8 * 7);
        self.has_snapshot &= !is_trimming;
        is_wrapping && !std::mem::replace(&mut self.has_snapshot, true)
    }

    pub fn on_trim(&mut self, needed_bytes: u64) {
        (self.seconds, self.tail_bytes) = (0, 0);
        self.trims_left = self.trims_left.saturating_sub(1);
        self.needed_bytes = [self.needed_bytes[1], needed_bytes];
    }
}

/// The broker and a reader pay by the message as well as by the byte.
fn weight(messages: &[Vec<u8>]) -> u64 {
    messages.iter().map(|message| message.len() as u64 + RECORD_BYTES).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes so many MiB in each second. Returns the seconds of the trims, and of the snapshots.
    fn run(policy: Retention, load: &[(usize, u32)]) -> [Vec<u32>; 2] {
        let (mut trims, mut trimmed, mut snapshots) = (Trims::new(policy, 0), vec![], vec![]);
        let seconds = load.iter().flat_map(|&(mib, seconds)| (0..seconds).map(move |_| mib));
        for (mib, second) in seconds.zip(1..) {
            let (is_trimming, transaction) = (trims.tick(), [vec![0; mib << 20]]);
            if mib > 0 {
                trims.on_append(&transaction);
                trims.on_sync(&transaction, is_trimming);
            }
            snapshots.extend(trims.takes_snapshot(is_trimming).then_some(second));
            if is_trimming {
                trims.on_trim(0);
                trimmed.push(second);
            }
        }
        [trimmed, snapshots]
    }

    #[test]
    fn a_light_tail_outlasts_a_slow_host_and_a_heavy_one_is_kept_as_long_as_it_is_told() {
        let policy = Retention::new(1 << 30);
        assert_eq!(run(policy, &[(1, 9), (0, 3_000)]), [vec![660, 1_320], vec![]]);
        assert_eq!(run(policy, &[(1, 200)]), [vec![90, 180], vec![]]);
        let patient = Retention { tail_seconds: 700, ..policy };
        assert_eq!(run(patient, &[(1, 800), (0, 700)]), [vec![700, 1_400], vec![]]);
    }

    #[test]
    fn each_trim_has_a_snapshot_for_as_long_as_the_stream_wraps_within_the_tails_time() {
        let [trims, snapshots] = run(Retention::new(1 << 20), &[(1, 180), (0, 3_000)]);
        assert_eq!((trims, snapshots), (vec![90, 180, 840, 1_500], vec![63, 90, 180, 840]));
    }
}
