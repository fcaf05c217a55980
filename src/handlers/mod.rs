//! The handlers of `warrener work`: run a program, or send an HTTP request.

pub(crate) mod http;
pub(crate) mod program;
pub(crate) mod retry_after;
pub(crate) mod shortage;
