//! What stops a coordinator, because going on would be a guess.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Damage {
    #[error(
        "the journal's record at offset {offset} is damaged; stop every coordinator and run \
         `warrener repair`, which keeps all that is readable"
    )]
    Unreadable { offset: u64 },
    #[error(
        "the journal's records before offset {first} were trimmed while they were still needed, or \
         a power cut has taken those that replaced them; remove any policy that sets max-age or \
         max-length-bytes on it, then run `warrener repair`, which keeps all that is left"
    )]
    Trimmed { first: u64 },
    #[error(
        "the journal was deleted, and has not been written again in full; wait for the coordinator \
         that is doing so, or if none is left, run `warrener repair`, which keeps all that is there"
    )]
    Unfinished,
    #[error(
        "the journal's record at offset {offset} has format {version}, which is newer than this \
         program; upgrade Warrener"
    )]
    Newer { offset: u64, version: u8 },
}
