//! What only an operator's commands ask of the broker.
