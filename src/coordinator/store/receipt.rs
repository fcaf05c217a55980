//! The row of a message that has been applied, so that a second copy of it is not.

use serde::{Deserialize, Serialize};

use super::Name;
use crate::protocol::{AnyState, Json, Span, Status, Time, Token};

/// The message's sender, and its number there.
pub(crate) type ReceiptId = (Name, u64);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Receipt {
    pub at: Time,
    pub kept_for: Span,
    /// The sender needs no first answer to a message with a lower number.
    pub floor: u64,
    /// In order, each with how many calls in a row got it.
    pub answers: Vec<(u32, FirstAnswer)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum FirstAnswer {
    /// The call is safe to apply again.
    SafeToRepeat,
    /// All but its key, which the call gives again.
    Brief(Status, Option<AnyState>),
    Whole(Json),
    /// The call waited, with this position.
    Waiting(Token),
}
