//! Moving state between namespaces.

use super::Rules;
use crate::protocol::{Answer, Call, Json, Refusal};

impl Rules {
    pub(super) fn transfer(&mut self, _step: &Json) -> Result<Answer, Refusal> {
        Err(Refusal::bad("not built yet"))
    }

    /// Every call passes here first.
    pub(super) fn check_admitted(&self, _call: &Call) -> Result<(), Refusal> {
        Ok(())
    }
}
