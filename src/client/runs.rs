//! `start` and its reports, for programs that consume a queue themselves.

use std::fmt;

use super::{
    Client, Error, Failure, Hold, Outcome, Receipt, Result, error::promised, jobs::encode,
};
use crate::protocol::{Call, Job, Key, State, Status, Token};

/// The answer to [`Client::start`].
#[derive(Debug)]
#[must_use = "dropping a lease gives its job back"]
pub enum Admission {
    /// Run it, report, and then ack.
    Run(Lease),
    /// It needs no run, being in this state. Ack it.
    Skip(State),
    /// Its lane is paused or at its limit, and the coordinator now keeps it. Ack it.
    Held,
}

/// The right to run a job. Dropping it gives the job back, with no attempt spent.
#[must_use = "dropping a lease gives its job back"]
pub struct Lease {
    hold: Hold,
    attempt: u32,
    crashes: u32,
    client: Client,
}

impl Client {
    /// Asks to run a job that you took from a queue yourself. A [`Worker`](crate::Worker) does
    /// this for you. A job that the coordinator did not publish as JSON must name its
    /// [`queue`](Job::queue), so that it can be published again.
    pub async fn start(&self, job: impl Into<Job>) -> Result<Admission> {
        let (answer, hold) = self.call_to_hold(Call::Start { job: encode(job) }).await?;
        match (answer.status, hold) {
            (Status::Run, Some(hold)) => Ok(Admission::Run(Lease {
                hold,
                attempt: promised(answer.attempt)?,
                crashes: answer.crashes.unwrap_or_default(),
                client: self.clone(),
            })),
            (Status::Skip, _) => promised(answer.work_state()).map(Admission::Skip),
            (Status::Held, _) => Ok(Admission::Held),
            _ => Err(Error::unexpected(answer)),
        }
    }
}

impl Lease {
    /// Says how the run ended.
    pub async fn report(self, ended: Result<Outcome, Failure>) -> Result<Receipt> {
        let receipt = Receipt::read(self.client.call(self.hold.report(ended)).await?)?;
        self.hold.settle();
        Ok(receipt)
    }

    /// The work's key.
    pub fn key(&self) -> Key {
        self.hold.key
    }

    /// Greater than that of every earlier claim, so a store can refuse an older run.
    pub fn token(&self) -> Token {
        self.hold.token
    }

    /// One more than the job's failures so far.
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// How many workers have died while running it.
    pub fn crashes(&self) -> u32 {
        self.crashes
    }

    /// Completes when the claim is taken away, or lost with the connection.
    pub async fn revoked(&self) {
        self.hold.revocation.signal.cancelled().await;
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("key", &self.key()).field("token", &self.token()).finish()
    }
}
