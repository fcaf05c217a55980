//! A seeded simulator over the real replica, rules and journal.

mod planted;

pub(crate) use planted::Planted;
