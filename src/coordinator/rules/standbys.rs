//! The other coordinators, as their ticks describe them. A standby that differs from the leader
//! would change the rules as soon as it took over.

use std::collections::BTreeMap;

use super::{context::Context, io::Peer};
use crate::protocol::{Span, clip, limits, listing::Standby};

/// A standby that has not ticked for this long is gone.
const SILENCE: Span = Span::seconds(5);
const MAX_STANDBYS: usize = 100;
const MAX_CLOCK_AHEAD: Span = Span::seconds(5);
/// A tick may have waited in the inbox, so a clock must seem further behind.
const MAX_CLOCK_BEHIND: Span = Span::seconds(60);

#[derive(Default)]
pub(super) struct Standbys(BTreeMap<String, Standby>);

impl Standbys {
    pub fn on_tick(&mut self, cx: &Context, peer: Peer, lag: u64) {
        let short = |text: &str| clip(text, limits::NAME_BYTES).to_owned();
        let mut differences = Vec::new();
        for (flag, ours) in cx.settings.flags() {
            let theirs = peer.settings.get(flag).filter(|theirs| **theirs != ours);
            differences
                .extend(theirs.map(|theirs| format!("--{flag} is {}, not {ours}", short(theirs))));
        }
        match peer.clock {
            Some(clock) if clock - cx.now > MAX_CLOCK_AHEAD => {
                differences.push("its clock is ahead of the leader's".into());
            }
            Some(clock) if cx.now - clock > MAX_CLOCK_BEHIND => {
                differences.push("its clock is behind the leader's, or calls wait long".into());
            }
            _ => {}
        }
        let (name, version) = (short(&peer.name), peer.version.as_deref().map(short));
        self.0.retain(|other, standby| *other != name && cx.now - standby.seen < SILENCE);
        if self.0.len() < MAX_STANDBYS {
            let format = peer.format.unwrap_or(1);
            self.0.insert(
                name.clone(),
                Standby { name, version, format, differences, lag, seen: cx.now },
            );
        }
    }

    pub fn list(&self, cx: &Context) -> impl Iterator<Item = &Standby> {
        self.0.values().filter(|standby| cx.now - standby.seen < SILENCE)
    }

    pub fn warnings(&self, cx: &Context) -> impl Iterator<Item = String> {
        self.list(cx).filter(|standby| !standby.differences.is_empty()).map(|standby| {
            let (name, differences) = (&standby.name, standby.differences.join(", and "));
            format!("the standby {name} differs from the leader: {differences}; make them the same")
        })
    }
}
