//! A RabbitMQ sidecar that keeps work from being done twice, or lost.

mod amqp;
mod cli;
mod client;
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
