//! The worker runtime, and the command and HTTP handlers.
