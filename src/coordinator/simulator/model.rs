//! The namespace's history, with a check on each change to a work.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    endings::Endings,
    facts::Facts,
    lanes::Lanes,
    quotas::Quotas,
    state::{Checked, Snapshot, ensure},
    workload::{CALLBACK, TICK},
};
use crate::{
    coordinator::store::{Change, Limits, Name, RowId, RunMode, Stage, Step, Work},
    protocol::{Job, Key, State, Time, Token},
};

#[derive(Default)]
pub(super) struct Model {
    pub state: Snapshot,
    pub lanes: Lanes,
    pub quotas: Quotas,
    pub endings: Endings,
    /// Who was given each token, and for what.
    pub claims: BTreeMap<Token, (Key, Name)>,
    pub tickets: BTreeSet<(Key, Token)>,
    /// The ids of flows whose callback was accepted.
    pub callbacks: BTreeSet<String>,
    /// When each lane last did anything.
    pub lane_activity: BTreeMap<Name, Time>,
    pub ticks: BTreeSet<(String, Time)>,
    pub free_deaths: usize,
    pub taken_runs: usize,
    /// The payloads of the submits that have been accepted.
    pub accepted_calls: BTreeSet<u64>,
    /// Those of them that another job may have kept out at first.
    pub calls_with_a_twin: BTreeSet<u64>,
}

impl Model {
    /// Applies a whole transaction, and returns its first breach.
    pub fn apply(&mut self, changes: &[Change], facts: &Facts, clock: Time) -> Checked {
        let mut checked = self.endings.begin(&self.state, changes);
        for change in changes {
            checked = checked.and(self.apply_change(change, facts, clock));
        }
        checked
    }

    fn apply_change(&mut self, change: &Change, facts: &Facts, clock: Time) -> Checked {
        let mut checked = Ok(());
        match change {
            _ if self.state.rows.get(&change.id()) == Some(change) => {}
            Change::Work(key, new) => {
                let old = self.state.work(*key).cloned().unwrap_or_default();
                let new = new.clone().unwrap_or_default();
                checked = (self.lanes.check(&self.state, *key, [&old, &new], facts))
                    .and(self.quotas.check(&self.state, [&old, &new], facts))
                    .and(self.endings.check(&self.state, *key, [&old, &new], facts))
                    .and(self.check_early_claim(&old, &new))
                    .and(self.check_change(*key, &old, &new, facts, clock))
                    .map_err(|breach| format!("{breach}: from {old:#?} to {new:#?}"));
            }
            Change::Lane(lane, new) => {
                if self.state.lane(lane).map(|row| row.limits).unwrap_or_default()
                    != new.as_ref().map(|row| row.limits).unwrap_or_default()
                {
                    self.lanes.on_limits_changed();
                }
                self.lane_activity.insert(lane.clone(), clock);
            }
            Change::Endings(_, None) => {
                if let Some(Change::Endings(_, Some(row))) = self.state.rows.get(&change.id()) {
                    let is_there = row.iter().all(|it| facts.history.binary_search(&it.id).is_ok());
                    checked =
                        ensure(is_there, "the history lacks an ending that has left the journal");
                }
            }
            _ => self.quotas.on_change(change),
        }
        super::reader::apply(&mut self.state.rows, change);
        checked
    }

    fn check_change(
        &mut self,
        key: Key,
        old: &Work,
        new: &Work,
        facts: &Facts,
        clock: Time,
    ) -> Checked {
        let is_same_claim = old.token == new.token && old.state() == new.state();
        let lane = old.job().map(|job| job.route.lane.clone());
        let is_cancelled = || facts.may_be_cancelled(&self.state, key, old);
        if let Some(claim) = old.claim().filter(|_| !is_same_claim) {
            let has_moved_on = old.state() == State::Requested
                && !matches!(new.state(), State::Requested | State::Absent);
            let is_over = facts.dead_callers.contains(&claim.caller)
                || facts.reported.contains(&old.token)
                || facts.returned.contains(&old.token)
                || claim.until <= clock;
            ensure(has_moved_on || is_over || is_cancelled(), "a live caller lost its claim")?;
            self.lane_activity.extend(lane.map(|lane| (lane, clock)));
        }
        let is_overdue = |work: &Work| matches!(&work.stage, Stage::Running(run) if run.mode == RunMode::Overdue);
        if let Some(claim) = old.claim().filter(|_| !is_overdue(old)) {
            let is_stopping =
                new.history().stopping.as_ref().is_some_and(|it| it.token == old.token);
            let was_in_time = facts.arrivals.get(&old.token).is_some_and(|it| it.at < claim.until);
            let is_revoked = is_stopping || is_overdue(new);
            ensure(
                !(is_revoked && was_in_time) || is_cancelled() || facts.has_clock_jumped,
                "a run was revoked after its report",
            )?;
        }
        if let (Stage::Held(held), Stage::Dead(_)) = (&old.stage, &new.stage) {
            let is_paused = !self.state.is_open(&held.job.route, new.since);
            let backs_off = held.until > old.history().retry_until;
            ensure(is_paused || backs_off, "a job died without the retry that it was owed")?;
        }
        if let Some(claim) = new.claim().filter(|_| !is_same_claim) {
            let has_risen = self.claims.keys().last() < Some(&new.token);
            // First, since transactions are applied again after a power cut, and failed checks then
            // ignored.
            self.claims.insert(new.token, (key, claim.caller.clone()));
            self.taken_runs +=
                usize::from(matches!(&new.stage, Stage::Running(run) if run.mode.is_taken()));
            ensure(has_risen, "a token did not rise")?;
            ensure(old.state() != new.state(), "a work was given a second holder")?;
        }
        match new.job() {
            Some(kept) if new.token != old.token && new.state() != State::Running => {
                self.check_acceptance(key, [old, new], &Job::parse(&kept.text).unwrap(), facts)
            }
            _ => Ok(()),
        }
    }

    fn check_early_claim(&mut self, old: &Work, new: &Work) -> Checked {
        match (&old.stage, &new.stage) {
            (_, Stage::Running(run)) if run.mode.is_early() && old.token != new.token => {
                let Limits { rate, concurrency, ordered, .. } =
                    self.state.limits(&run.job.route.lane);
                let is_unlimited = (rate, concurrency, ordered == Some(true))
                    == (None, None, false)
                    && run.job.route.quotas.is_empty()
                    && self.state.kind_limits().is_none();
                let is_clean = old.history().crashes == 0 && old.history().crashed_run.is_none();
                let has_no_deadline = run.claim.until == Time::NEVER && run.job.expires.is_none();
                let is_free = is_unlimited && is_clean && has_no_deadline;
                ensure(is_free, "a job was claimed early that must not be")
            }
            (Stage::Running(run), _) if run.mode.is_early() => {
                self.free_deaths += usize::from(new.history().crashed_run == Some(old.token));
                ensure(new.history().crashes == 0, "a job that was claimed early was blamed")
            }
            _ => Ok(()),
        }
    }

    fn check_acceptance(
        &mut self,
        key: Key,
        [old, new]: [&Work; 2],
        job: &Job,
        facts: &Facts,
    ) -> Checked {
        let replaces =
            job.replace == Some(true) && matches!(old.state(), State::Queued | State::Held);
        ensure(!old.state().is_under_way() || replaces, "an unfinished work was accepted again")?;
        // A job that `start` holds for an absent work is old, and has its own ticket.
        if job.ticket.as_ref().map(|ticket| ticket.text()) != Some(&format!("\"{}\"", new.token)) {
            return Ok(());
        }
        self.tickets.insert((key, new.token));
        if let Some(call) = job.payload.as_ref().and_then(|payload| payload.decode().ok()) {
            if facts.has_clock_jumped || facts.submitted[&call] <= old.since + old.fresh_for {
                self.calls_with_a_twin.insert(call);
            }
            let may_be_replay = old.state() == State::Dead && facts.disturbed.contains(&key);
            let is_excused =
                may_be_replay || facts.resent_unnumbered.contains(&call) || facts.may_lose_receipts;
            ensure(self.accepted_calls.insert(call) || is_excused, "a call was applied twice")?;
        }
        if let Some(id) = job.url.strip_prefix(CALLBACK) {
            let (number, flow) = self.state.flows().find(|(_, flow)| *flow.id == *id).unwrap();
            let ended = self.state.members(number).filter(|member| {
                matches!(member.step, Step::Done(_) | Step::Dead(_) | Step::Failed { .. })
            });
            let is_complete = ended.count() as u64 == flow.counts.total && !flow.open;
            ensure(is_complete, "a callback came before its flow's members had ended")?;
            ensure(self.callbacks.insert(id.into()), "a callback was accepted twice")?;
        }
        if let Some(name) = job.url.strip_prefix(TICK) {
            let Some(Change::Schedule(_, Some(row))) =
                self.state.rows.get(&RowId::Schedule(name.into()))
            else {
                return Err("a removed schedule ticked".into());
            };
            ensure(row.next <= new.since, "a schedule ticked early")?;
            ensure(self.ticks.insert((name.into(), row.next)), "a tick made two runs")?;
        }
        Ok(())
    }
}
