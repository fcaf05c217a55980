//! All the tables, and the one way to change them.

use std::{borrow::Cow, collections::BTreeMap, ops::Bound};

use serde::{Deserialize, Serialize};

use super::{
    Breaker, BreakerId, Flow, FlowNo, Frontier, Gate, Lane, Member, MemberId, Name, Page, PageId,
    Receipt, ReceiptId, Schedule, Shard, Take, Waiter, WaiterId, Work, shards::Shards,
};
use crate::protocol::{Json, Key, Time, Token};

pub(crate) trait Table {
    type Id;
    type Row;

    /// `None` deletes the row.
    fn change(id: Self::Id, row: Option<Self::Row>) -> Change;
}

/// Declares each table beside the works once, for the store, its changes and its sweep. A new table
/// goes last. `+ Page` marks where the frontier's pages stand among them.
macro_rules! tables {
    ($($Table:ident $table:ident: $Id:ty => $Row:ty, $(+ $Page:ident,)?)*) => {
        /// Everything that survives a coordinator. The tables are for reading: only
        /// [`apply`](Store::apply) keeps the count of bytes right.
        #[derive(Clone, Default)]
        pub(crate) struct Store {
            /// Every work that the frontier does not have.
            works: Shards,
            pub frontier: Frontier,
            $(pub $table: BTreeMap<$Id, $Row>,)*
            /// The greatest token given so far.
            pub last_token: Token,
            bytes: u64,
        }

        /// A row as it now is, or `None` if it is deleted.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub(crate) enum Change {
            Work(Key, Option<Work>),
            $($Table($Id, Option<Box<$Row>>), $(
                /// Only in a sweep: several works as they now are.
                $Page(Box<Page>),
            )?)*
        }

        /// Where a row is. Sweeps go in this order.
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub(crate) enum RowId {
            Work(Key),
            $($Table($Id), $($Page(PageId),)?)*
        }

        /// A type for each table, by which the rules give each table one owner.
        pub(crate) mod table {
            pub(crate) struct Work;
            $(pub(crate) struct $Table;)*
        }

        $(impl Table for table::$Table {
            type Id = $Id;
            type Row = $Row;

            fn change(id: $Id, row: Option<$Row>) -> Change {
                Change::$Table(id, row.map(Box::new))
            }
        })*

        impl Change {
            pub fn id(&self) -> RowId {
                match self {
                    Change::Work(key, _) => RowId::Work(*key),
                    $(Change::$Table(id, _) => RowId::$Table(id.to_owned()),)*
                    Change::Page(page) => RowId::Page(page.end()),
                }
            }
        }

        impl Store {
            /// Returns the change that undoes it.
            pub fn apply(&mut self, change: &Change) -> Option<Change> {
                match change {
                    Change::Work(key, work) => Some(Change::Work(*key, self.put_work(*key, work.as_ref()))),
                    $(Change::$Table(id, row) => {
                        let old = match row {
                            Some(row) => self.$table.insert(id.to_owned(), (**row).clone()),
                            None => self.$table.remove(id),
                        };
                        self.bytes += row_bytes(id, row.as_ref());
                        self.bytes -= row_bytes(id, old.as_ref());
                        Some(Change::$Table(id.to_owned(), old.map(Box::new)))
                    })*
                    Change::Page(page) => {
                        page.changes()?.iter().for_each(|change| drop(self.apply(change)));
                        None
                    }
                }
            }

            /// What a sweep writes past `after`, in the order of [`RowId`].
            pub fn rows_after<'a>(&'a self, after: Option<&'a RowId>) -> impl Iterator<Item = Change> {
                let works = match after {
                    None => Some(None),
                    Some(RowId::Work(key)) => Some(Some(*key)),
                    Some(_) => None,
                };
                let works = works.into_iter().flat_map(|after| self.works.after(after));
                works.map(|(key, work)| Change::Work(key, Some(work.into_owned())))$(.chain({
                    let from = match after {
                        Some(RowId::$Table(id)) => Bound::Excluded(id),
                        _ => Bound::Unbounded,
                    };
                    self.$table
                        .range::<$Id, _>((from, Bound::Unbounded))
                        .map(|(id, row)| Change::$Table(id.to_owned(), Some(Box::new(row.clone()))))
                        .take_while(move |change| after.is_none_or(|after| change.id() > *after))
                })$(.chain({
                    let from = if let Some(RowId::$Page(id)) = after { Some(id) } else { None };
                    self.frontier
                        .pages_after(from)
                        .map(|page| Change::$Page(Box::new(page.clone())))
                        .take_while(move |change| after.is_none_or(|after| change.id() > *after))
                }))?)*
            }
        }
    };
}

tables! {
    Waiter waiters: WaiterId => Waiter,
    Lane lanes: Name => Lane,
    Flow flows: FlowNo => Flow,
    Member members: MemberId => Member,
    Schedule schedules: Name => Schedule,
    Note notes: Name => Json,
    Breaker breakers: BreakerId => Breaker,
    Gate gates: Name => Gate,
    KindPause kind_pauses: Name => Time,
    + Page,
    Receipt receipts: ReceiptId => Receipt,
    Take takes: Token => Take,
    QueuePause queue_pauses: BreakerId => Name,
}

impl Store {
    /// What one sweep would write.
    pub fn bytes(&self) -> u64 {
        self.bytes + self.frontier.bytes()
    }

    pub fn work(&self, key: &Key) -> Option<Cow<'_, Work>> {
        self.works.get(key).or_else(|| self.frontier.get(key).map(Cow::Owned))
    }

    /// Starts bringing a work's row into the processor's cache.
    pub fn prefetch(&self, key: &Key) {
        self.works.prefetch(key);
        self.frontier.prefetch(key);
    }

    /// Without those of the frontier, which has its own deadlines.
    pub fn works_in(&self, shard: Shard) -> impl Iterator<Item = (Key, Cow<'_, Work>)> {
        self.works.in_shard(shard)
    }

    /// In order of key.
    pub fn works_after(&self, after: Option<Key>) -> impl Iterator<Item = (Key, Cow<'_, Work>)> {
        let paged = self.frontier.keys_after(after).filter_map(|key| Some((key, self.work(&key)?)));
        let (mut paged, mut others) = (paged.peekable(), self.works.after(after).peekable());
        std::iter::from_fn(move || {
            let next_other = others.peek().map(|(key, _)| *key);
            paged
                .next_if(|(key, _)| next_other.is_none_or(|other| *key < other))
                .or_else(|| others.next())
        })
    }

    /// Every row, with each work by itself.
    #[cfg(test)]
    pub fn rows(&self) -> Vec<Change> {
        let works =
            self.works_after(None).map(|(key, work)| Change::Work(key, Some(work.into_owned())));
        let others =
            self.rows_after(None).filter(|row| !matches!(row, Change::Work(..) | Change::Page(_)));
        works.chain(others).collect()
    }

    /// As [`apply`](Store::apply), but it returns the work that was there.
    pub fn put_work(&mut self, key: Key, work: Option<&Work>) -> Option<Work> {
        let (held, unpaged) = (work.and_then(Work::paged), work.filter(|it| it.paged().is_none()));
        let old = self.works.put(key, unpaged);
        self.bytes += row_bytes(&key, unpaged);
        self.bytes -= row_bytes(&key, old.as_ref());
        let old = old.or_else(|| self.frontier.remove(&key));
        if let Some((work, held)) = work.zip(held) {
            self.frontier.insert(key, work, held);
        }
        old
    }
}

/// A row's size in the journal, with the tags of its table and of its `Some`.
fn row_bytes(id: &impl Serialize, row: Option<&impl Serialize>) -> u64 {
    row.map_or(0, |row| 2 + encoded_len(&(id, row)))
}

#[cfg(test)]
impl Change {
    pub fn bytes(&self) -> u64 {
        encoded_len(self)
    }
}

fn encoded_len(value: &impl Serialize) -> u64 {
    let size = postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default());
    size.unwrap_or(0) as u64
}
