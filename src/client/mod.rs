//! The client: calls, coalescing and resending.
