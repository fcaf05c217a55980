//! The `transfer` call, and the lines of an export.
