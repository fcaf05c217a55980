//! A finished work in 15 bytes. Nearly every row of a large crawl is one.

use super::{Past, Retired, Retirer, Stage, Work};
use crate::protocol::{Span, Time};

/// Only how a row is kept in memory, never how it is stored.
#[derive(Clone, Copy)]
pub(super) struct Packed([u8; 15]);

/// The width in bits of: whether it is done, its retirer, `since`, its token's age, and
/// `fresh_for` in seconds.
const WIDTHS: [u32; 5] = [1, 2, 43, 43, 31];
const RETIRERS: [Retirer; 3] = [Retirer::DoneWithToken, Retirer::DoneWithoutToken, Retirer::Other];
/// A token given in the same millisecond as `since` is a little ahead of it.
const LEAD_MICROS: u64 = 1_000_000;

impl Packed {
    /// `None` for a work that would not come back exactly as it is.
    pub fn new(work: &Work) -> Option<Packed> {
        let done = match work.stage {
            Stage::Gone => 0,
            Stage::Done(None) => 1,
            _ => return None,
        };
        let retirer = match &work.past {
            None => 0,
            Some(past) => {
                let usual = |by| **past == retired_past(work.token, work.since, by);
                RETIRERS.into_iter().position(usual)? as u64 + 1
            }
        };
        let age = match work.token {
            0 => 0,
            token => horizon(work.since).checked_sub(token).filter(|&age| age > 0)?,
        };
        let seconds = work.fresh_for.0.is_multiple_of(1_000).then_some(work.fresh_for.0 / 1_000)?;
        let mut bits = 0_u128;
        for (field, width) in
            [done, retirer, work.since.0, age, seconds].into_iter().zip(WIDTHS).rev()
        {
            bits = (field >> width == 0).then_some(bits << width | u128::from(field))?;
        }
        bits.to_le_bytes().first_chunk().copied().map(Packed)
    }

    pub fn unpack(self) -> Work {
        let mut bytes = [0; 16];
        bytes[..15].copy_from_slice(&self.0);
        let mut bits = u128::from_le_bytes(bytes);
        let [done, retirer, since, age, seconds] = WIDTHS.map(|width| {
            let field = bits as u64 & ((1 << width) - 1);
            bits >>= width;
            field
        });
        let since = Time(since);
        let token = if age == 0 { 0 } else { horizon(since) - age };
        let by = retirer.checked_sub(1).map(|at| RETIRERS[at as usize]);
        Work {
            stage: if done == 1 { Stage::Done(None) } else { Stage::Gone },
            since,
            token,
            fresh_for: Span::seconds(seconds),
            past: by.map(|by| Box::new(retired_past(token, since, by))),
        }
    }
}

fn horizon(since: Time) -> u64 {
    since.micros().saturating_add(LEAD_MICROS)
}

fn retired_past(through: u64, since: Time, by: Retirer) -> Past {
    let retired = Retired { through, until: since + Retired::KNOWN_FOR, by };
    Past { retired: Some(retired), ..Past::default() }
}
