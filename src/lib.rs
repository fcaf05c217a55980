//! A RabbitMQ sidecar that keeps work from being done twice, or lost.
//!
//! Start at [`Client`], which submits a [`Job`] or requests a [`Claim`], and at [`Worker`], which
//! runs jobs. Both need a coordinator: `warrener serve`.

mod amqp;
mod cli;
mod client;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod journal;
mod protocol;
mod replica;
mod rows;
mod rules;
mod server;
#[cfg(test)]
mod simulator;
mod worker;

#[doc(hidden)]
pub use cli::command_line;
pub use client::*;
pub use protocol::{Counts, ErrorCode, Event, FlowState, Holding, Job, Key, Raw, State, Token};
pub use worker::*;
