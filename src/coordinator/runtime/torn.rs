//! Telling a stream that a power cut has torn from a broker that is down.
//!
//! The broker never says so. It crashes a reader, sends it nothing more, or does not start the
//! stream. An outage does all that too, but then the synced tail fails as well.

use std::time::Duration;

use tokio::time::Instant;

use super::{Config, Error, tail};
use crate::{
    amqp,
    coordinator::{journal::Damage, replica::StepDown},
};

/// A stream can take longer than a quorum queue to elect its leader.
const FAILING_FOR: Duration = Duration::from_secs(20);

/// Tries in a row that have failed to read the stream to its end.
#[derive(Default)]
pub(super) struct Failures {
    count: usize,
    /// Since when the tail has worked after each, and after how many.
    unexplained: Option<(Instant, usize)>,
}

impl Failures {
    /// Counts one more. Returns whether every node has had its turn and its time.
    pub async fn show_tear(&mut self, error: &Error, config: &Config) -> bool {
        self.count += 1;
        let is_trimmed = matches!(error, Error::Replica(StepDown::Damaged(Damage::Trimmed { .. })));
        // The first is mostly a node that has just been lost, and the next try must not wait.
        if self.count == 1 || !(is_trimmed || may_be_tear(error)) || !tail::is_working(config).await
        {
            self.unexplained = None;
            return false;
        }
        let (since, count) = self.unexplained.get_or_insert((Instant::now(), 0));
        *count += 1;
        since.elapsed() >= FAILING_FOR && *count > config.broker.each_node().count()
    }
}

pub(super) fn may_be_tear(error: &Error) -> bool {
    use amqp::Error::{Differs, Lost, NotFound};
    matches!(error, Error::Stalled | Error::Broker(Lost(_) | Differs(_) | NotFound(_)))
}
