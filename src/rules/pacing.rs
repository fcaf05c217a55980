//! Letting jobs out of lanes only as fast as they may start.
//!
//! Letting out reserves nothing: limits are charged at `start`. So a job that is lost, or stuck in
//! a queue, never holds a place that another could use.

use std::ops::Bound;

use super::{Rules, Timer, lanes::EVERY_LANE};
use crate::{
    protocol::{Span, Time},
    rows::{Lane, Name, Stage},
};

/// The most unstarted jobs that a lane has in one queue.
const WINDOW: usize = 256;
/// A full window lets one more job out after this long without a start.
const STALL: Span = Span::seconds(10);
/// A start may be this late and still count as on time. Without it, the trip from letting out to
/// `start` would be added to every gap.
const SLACK_MICROS: u64 = 25_000;

/// What holds for a lane, from its own row and the defaults.
pub(super) struct Limits {
    pub rate: Option<f64>,
    pub concurrency: Option<u32>,
    pub learned_rate: Option<f64>,
}

impl Limits {
    /// Stretched by the slack, so that catching up never puts too many starts in one second.
    pub fn gap_micros(&self) -> Option<u64> {
        let rate = [self.rate, self.learned_rate].into_iter().flatten().reduce(f64::min)?;
        Some(((1e6 / rate + SLACK_MICROS as f64 / rate.max(1.0)).ceil() as u64).max(1))
    }
}

impl Rules {
    pub(super) fn limits(&self, lane: &str) -> Limits {
        let own = self.store.lanes.get(lane);
        let default = self.store.lanes.get(EVERY_LANE).filter(|_| !lane.is_empty());
        let learned = own.and_then(|own| own.trouble.as_ref()?.learned);
        Limits {
            rate: own.and_then(|own| own.rate).or(default.and_then(|all| all.rate)),
            concurrency: own
                .and_then(|own| own.concurrency)
                .or(default.and_then(|all| all.concurrency)),
            learned_rate: learned.map(|learned| learned.rate),
        }
    }

    pub(super) fn paused_until(&self, lane: &str) -> Option<Time> {
        if self.is_draining() {
            return Some(Time::NEVER);
        }
        let until = |lane| self.store.lanes.get(lane)?.paused_until;
        until(lane).max(until(EVERY_LANE)).filter(|until| *until > self.now)
    }

    /// Whether its jobs can go straight to their queue.
    pub(super) fn is_lane_free(&self, lane: &str) -> bool {
        self.room(lane) == usize::MAX && self.traffic.held(lane) == 0
    }

    /// How many of its jobs may start at this moment.
    fn room(&self, lane: &str) -> usize {
        if self.paused_until(lane).is_some() {
            return 0;
        }
        let (row, limits) = (self.store.lanes.get(lane), self.limits(lane));
        let running = self.traffic.lanes.get(lane).map(|load| &load.running);
        let mut room = usize::MAX;
        if let Some(concurrency) = limits.concurrency {
            room =
                (concurrency as usize).saturating_sub(running.map_or(0, |running| running.len()));
        }
        if let Some(trouble) =
            row.and_then(|row| row.trouble.as_ref()).filter(|trouble| trouble.strikes > 0)
        {
            let is_taken = running.and_then(|running| running.last()) > Some(&trouble.backed_off);
            room = room.min(usize::from(!is_taken));
        }
        if let Some(gap) = limits.gap_micros() {
            let late_by = self.now.micros().checked_sub(self.next_slot(row, gap));
            room = room.min(late_by.map_or(0, |late_by| 1 + (late_by / gap) as usize));
        }
        room
    }

    fn next_slot(&self, row: Option<&Lane>, gap_micros: u64) -> u64 {
        let last = row.map_or(0, |row| row.last_slot_micros);
        let next = if last == 0 { 0 } else { last.saturating_add(gap_micros) };
        next.max(self.now.micros().saturating_sub(SLACK_MICROS))
    }

    /// Charges a start to its lane, if there is room for it.
    pub(super) fn admit(&mut self, lane: &Name) -> bool {
        if self.room(lane) == 0 {
            return false;
        }
        if let Some(gap) = self.limits(lane).gap_micros() {
            let mut row = self.lane(lane);
            let slot = self.next_slot(Some(&row), gap);
            let idle_micros = slot - std::mem::replace(&mut row.last_slot_micros, slot);
            self.note_pace(&mut row, idle_micros <= gap.saturating_mul(2));
            self.put_lane(lane, row);
        }
        true
    }

    pub(super) fn has_lane_to_serve(&self) -> bool {
        let has_turns = !self.traffic.ready.is_empty() || self.traffic.review_after.is_some();
        has_turns && self.paused_until(EVERY_LANE).is_none()
    }

    /// Gives the next lane its turn: one job for each of its queues. False if none had a turn due.
    pub(super) fn serve_next_lane(&mut self) -> bool {
        if !self.has_lane_to_serve() {
            return false;
        }
        if let Some(after) = self.traffic.review_after.take() {
            let mut onward = self.traffic.lanes.range((Bound::Excluded(after), Bound::Unbounded));
            self.traffic.review_after = onward.next().map(|(lane, _)| lane.clone());
            self.traffic.review_after.clone().inspect(|lane| self.traffic.wake(lane));
        }
        if let Some(lane) = self.traffic.ready.pop_front() {
            self.serve_lane(&lane);
        }
        true
    }

    fn serve_lane(&mut self, lane: &Name) {
        let room = self.room(lane).min(WINDOW);
        // A pause that ends, or a run that ends, wakes the lane; a rate needs a timer.
        let mut wake = self.next_room(lane).unwrap_or(Time::NEVER);
        let Some(load) = self.traffic.lanes.get_mut(lane) else {
            return;
        };
        load.is_ready = false;
        let mut leaving = Vec::new();
        for line in load.lines.values().filter(|_| room > 0) {
            let stalled_at = line.moved.min(self.now) + STALL;
            match line.held.first() {
                Some(&(_, _, key)) if line.out < room || stalled_at <= self.now => {
                    leaving.push(key)
                }
                Some(_) => wake = wake.min(stalled_at),
                None => {}
            }
        }
        self.timers.set(Timer::Line(lane.clone()), wake);
        for key in leaving {
            let work = self.work(key);
            if let Stage::Held(held) = work.stage.clone() {
                // Jobs without a lane were held only by a pause of everything.
                self.publish(key, work, held.kept, !lane.is_empty());
            }
        }
    }

    /// When the lane's rate next makes more room.
    fn next_room(&self, lane: &str) -> Option<Time> {
        let gap = self.limits(lane).gap_micros()?;
        let last = self.store.lanes.get(lane)?.last_slot_micros;
        let late_by = self.now.micros().checked_sub(last.saturating_add(gap));
        let slots = late_by.map_or(0, |late_by| 1 + late_by / gap);
        let at = last.saturating_add(gap.saturating_mul(slots + 1));
        (slots.saturating_mul(gap) <= SLACK_MICROS).then_some(Time(at.div_ceil(1_000)))
    }
}
