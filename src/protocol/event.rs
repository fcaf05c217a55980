//! What the coordinator says unasked.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Counts, Key, State, Time, Token};

/// A message to one caller's reply queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Notice {
    Revoked {
        key: Key,
        token: Token,
        reason: String,
    },
    /// A job that was claimed early must not begin. If it has, it may go on.
    Recalled {
        key: Key,
        token: Token,
    },
}

/// Something that happened in a namespace. Delivery is best effort.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event")]
#[non_exhaustive]
pub enum Event {
    /// A caller died while it held claims. One that held many makes several of these.
    #[serde(rename = "caller.died")]
    #[non_exhaustive]
    CallerDied {
        /// Its reply queue.
        caller: String,
        /// What it held.
        held: Vec<Holding>,
    },
    /// A job was given up on.
    #[serde(rename = "job.dead")]
    #[non_exhaustive]
    JobDead {
        /// The work's key.
        key: Key,
        /// The job's `worker`.
        worker: String,
        /// The job's `processor`.
        processor: String,
        /// The job's `url`.
        url: String,
        /// Why.
        error: String,
    },
    /// A lane stopped starting jobs.
    #[serde(rename = "lane.paused")]
    #[non_exhaustive]
    LanePaused {
        /// The lane, or `*`.
        lane: String,
        /// When it reopens. `None` means when it is resumed.
        #[serde(default, with = "moment", skip_serializing_if = "Option::is_none")]
        until: Option<SystemTime>,
        /// `throttled`, `failing`, `paused`, or the reason that a worker gave.
        reason: String,
        /// With `failing`, the one queue whose jobs are stopped.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        queue: Option<String>,
    },
    /// A lane's pause ended.
    #[serde(rename = "lane.reopened")]
    #[non_exhaustive]
    LaneReopened {
        /// The lane, or `*`.
        lane: String,
    },
    /// Every member of a closed chain or group has ended.
    #[serde(rename = "flow.finished")]
    #[non_exhaustive]
    FlowFinished {
        /// The flow's id.
        id: String,
        /// How its members ended.
        counts: Counts,
    },
    /// A coordinator took over.
    #[serde(rename = "leader.elected")]
    #[non_exhaustive]
    LeaderElected {
        /// The coordinator's name.
        leader: String,
        /// Its epoch.
        epoch: u64,
    },
    /// A lane's concurrency or order cannot be kept, because its consumers do not report.
    #[serde(rename = "lane.unreported")]
    #[non_exhaustive]
    LaneUnreported {
        /// The lane.
        lane: String,
        /// The queue whose consumers say neither `start` nor `done`.
        queue: String,
    },
}

/// A claim that a caller held.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holding {
    /// The work's key.
    pub key: Key,
    /// The job's `worker`.
    pub worker: String,
    /// The job's `processor`.
    pub processor: String,
    /// The job's `url`.
    pub url: String,
    /// [`State::Requested`] or [`State::Running`].
    pub state: State,
    /// The claim's token.
    pub token: Token,
}

impl Event {
    /// Its routing key, which is also its field `event`.
    pub(crate) fn topic(&self) -> &'static str {
        match self {
            Event::CallerDied { .. } => "caller.died",
            Event::JobDead { .. } => "job.dead",
            Event::LanePaused { .. } => "lane.paused",
            Event::LaneReopened { .. } => "lane.reopened",
            Event::FlowFinished { .. } => "flow.finished",
            Event::LeaderElected { .. } => "leader.elected",
            Event::LaneUnreported { .. } => "lane.unreported",
        }
    }
}

/// A [`SystemTime`] written as every other time is.
mod moment {
    use serde::{Deserializer, Serializer};

    use super::{Deserialize, Serialize, SystemTime, Time};

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, to: S) -> Result<S::Ok, S::Error> {
        time.map(Time::from).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SystemTime>, D::Error> {
        Ok(Option::<Time>::deserialize(from)?.map(SystemTime::from))
    }
}
