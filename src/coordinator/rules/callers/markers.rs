//! Knowing that every call which was sent before some moment has been heard.
//!
//! Calls wait in the inbox while no coordinator leads, or while the leader is busy. So before the
//! leader acts on a caller's silence, it sends a marker through the inbox behind them.

use crate::{
    coordinator::rules::{context::Context, io::Inquiry},
    protocol::{Span, Time},
};

const RESEND_AFTER: Span = Span::seconds(1);
/// An alarm holds calls back in their callers' sockets, where a marker can overtake them.
const CATCH_UP_WITHIN: Span = Span::seconds(5);

/// Whether every call that reached the broker by some time has been heard.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Barrier {
    Passed,
    /// Ask again after the next marker.
    Pending,
}

#[derive(Default)]
pub(super) struct Markers {
    last_sent: u64,
    last_heard: u64,
    /// The marker that is waited for, or any later one.
    wanted: u64,
    send_at: Time,
    /// The oldest marker that has not come back, and when it was sent.
    oldest: Option<(u64, Time)>,
    heard_until: Time,
    /// A marker that is sent before this shows nothing of live callers.
    trusted_from: Time,
}

impl Markers {
    /// Returns the number of a marker that is yet to be sent.
    pub fn request(&mut self) -> u64 {
        (self.wanted, self.send_at) = (self.last_sent + 1, Time(0));
        self.wanted
    }

    /// Sends a marker if that is needed, and none is on its way.
    pub fn await_barrier(&mut self, until: Time) -> Barrier {
        #[cfg(test)]
        if crate::coordinator::simulator::Planted::ExpireUnheard.is_in() {
            return Barrier::Passed;
        }
        if self.heard_until < until && self.wanted <= self.last_heard {
            self.request();
            self.send_at = self.trusted_from;
        }
        if self.heard_until >= until { Barrier::Passed } else { Barrier::Pending }
    }

    pub fn deadline(&self) -> Time {
        if self.wanted > self.last_heard { self.send_at } else { Time::NEVER }
    }

    pub fn send_if_due(&mut self, cx: &mut Context) {
        if self.deadline() <= cx.now {
            self.last_sent += 1;
            if self.trusted_from <= cx.now {
                self.oldest.get_or_insert((self.last_sent, cx.now));
            }
            self.send_at = cx.now + RESEND_AFTER;
            cx.inquire(Inquiry::Marker(self.last_sent));
        }
    }

    pub fn on_marker(&mut self, number: u64) {
        self.last_heard = self.last_heard.max(number);
        if let Some((_, sent)) = self.oldest.take_if(|(oldest, _)| *oldest <= number) {
            self.heard_until = sent;
        }
    }

    pub fn on_alarm(&mut self, now: Time) {
        (self.trusted_from, self.oldest) = (now + CATCH_UP_WITHIN, None);
    }

    pub fn on_clock_set_back(&mut self) {
        self.trusted_from = Time(0);
        (self.send_at, self.heard_until, self.oldest) = (Time(0), Time(0), None);
    }
}
