//! Calls that wait on a work. Each work's are answered first come, first served.

use std::{collections::HashMap, ops::RangeInclusive};

use super::{
    callers::{Wait, check_caller, watched_caller},
    context::Context,
    given::Given,
    timers::Timers,
    works::{Ending, Outcome, Timing, Works},
};
use crate::{
    coordinator::store::{Asker, CallId, Change, Name, Waiter, WaiterId, WaitingOp},
    protocol::{Answer, Call, Json, Key, Named, Refusal, Span, State, Status, Time, Token},
};

const DEFAULT_WAIT: Span = Span::seconds(60);

#[derive(Default)]
pub(super) struct Waiters {
    /// Where a resent call finds its first copy.
    positions: HashMap<(Key, Name, CallId), Token>,
    timeouts: Timers<WaiterId>,
    /// The final answers of `submit`s that waited, by position, until they have their receipts.
    late_answers: Vec<(Token, Answer)>,
}

impl Waiters {
    pub fn take_over(works: &mut Works) -> Waiters {
        let mut waiters = Waiters::default();
        for (id, waiter) in works.cx.store.waiters.clone() {
            waiters.index(works, id, &waiter);
            if waiter.op == WaitingOp::Start && works.get(id.0).state() == State::Running {
                challenge(works, id.0, Some(id));
            }
        }
        waiters
    }

    /// Answers a call that can wait. The answer is `waiting` if it does.
    pub fn ask(
        &mut self,
        works: &mut Works,
        op: WaitingOp,
        given: &Given,
        wait: Option<Span>,
        asker: &Asker,
    ) -> Result<Answer, Refusal> {
        let key = given.key;
        check(&works.cx, op, given, asker)?;
        if self.find(&works.cx, key, asker).is_some_and(|id| self.readdress(works, id, asker)) {
            return Ok(Answer::new(Status::Waiting));
        }
        let answer = attempt(works, op, given, asker, Timing::Ready)?;
        if answer.status != Status::Waiting {
            return Ok(answer);
        } else if wait == Some(Span::ZERO) {
            challenge(works, key, None);
            return Ok(timeout(works, key));
        }

        let job = match op {
            WaitingOp::Start => works.cx.check_reserve().map(|()| given.text.clone()),
            WaitingOp::Submit => works.cx.check_room().map(|()| given.text.clone()),
            _ => works.cx.check_room().map(|()| given.without_payload()),
        }?;
        let (op, until) = match answer.until {
            Some(until) => (WaitingOp::StartAwaitingRate, until),
            None => (op, works.cx.now + wait.unwrap_or(DEFAULT_WAIT)),
        };
        let id = (key, works.cx.next_token());
        self.put(works, id, Some(Waiter { asker: asker.clone(), op, job, until }));
        if !matches!(op, WaitingOp::Result | WaitingOp::StartAwaitingRate) {
            challenge(works, key, (op == WaitingOp::Start).then_some(id));
        }
        Ok(Answer::new(Status::Waiting))
    }

    /// A call has been resent, and its answer goes to its newest address. Returns whether it waits.
    pub fn readdress(&mut self, works: &mut Works, id: WaiterId, asker: &Asker) -> bool {
        let Some(waiter) = works.cx.store.waiters.get(&id).cloned() else { return false };
        if waiter.asker != *asker {
            self.remove(works, id);
            self.put(works, id, Some(Waiter { asker: asker.clone(), ..waiter }));
        }
        true
    }

    pub fn take_late_answers(&mut self) -> Vec<(Token, Answer)> {
        std::mem::take(&mut self.late_answers)
    }

    /// The position of the call that has last begun to wait on a work.
    pub fn last_position(cx: &Context, key: Key) -> Token {
        cx.store.waiters.range(waiting_on(key)).next_back().map_or(0, |(id, _)| id.1)
    }

    /// Answers those who wait on a work, and can now be answered.
    pub fn on_change(&mut self, works: &mut Works, key: Key) {
        let mut rest = waiting_on(key);
        while let Some((&id, waiter)) = works.cx.store.waiters.range(rest).next() {
            rest = (key, id.1 + 1)..=(key, Token::MAX);
            match (works.get(key).state(), waiter.op) {
                // Whoever has just been granted it may have died while waiting.
                (State::Requested, _) => return challenge(works, key, None),
                (_, WaitingOp::StartAwaitingRate) => {}
                (state, WaitingOp::Result) if state.is_under_way() => {}
                _ if self.retry(works, id) => {}
                _ => challenge(works, key, Some(id)),
            }
        }
    }

    pub fn on_ending(&mut self, works: &mut Works, ending: &Ending) {
        let (state, fresh_until) = match ending.outcome {
            Outcome::Done { fresh_until, .. } => (State::Done, Some(fresh_until)),
            Outcome::Dead(_) => (State::Dead, None),
            // Those who wait may now have the work.
            Outcome::Abandoned(_) => return,
        };
        let about = |status| Answer::about(status, ending.key).in_state(state);
        while let Some((&id, waiter)) = works.cx.store.waiters.range(waiting_on(ending.key)).next()
        {
            let answer = match waiter.op {
                WaitingOp::Request | WaitingOp::Submit => {
                    Answer { fresh_until, ..about(Status::Duplicate) }
                }
                WaitingOp::Start | WaitingOp::StartAwaitingRate => about(Status::Skip),
                WaitingOp::Result => ending.result(),
            };
            self.answer(works, id, answer);
        }
    }

    /// Answers a `start` that waited on a runner who turns out to be alive.
    pub fn skip(&mut self, works: &mut Works, id: WaiterId) {
        if works.cx.store.waiters.contains_key(&id) {
            self.answer(works, id, Answer::about(Status::Skip, id.0).in_state(State::Running));
            works.note_skipped(id.0);
        }
    }

    pub fn deadline(&self) -> Time {
        self.timeouts.next()
    }

    /// Ends the wait that is most overdue, if any is.
    pub fn step(&mut self, works: &mut Works) {
        let Some(id) = self.timeouts.pop_due(works.cx.now) else { return };
        match works.cx.store.waiters.get(&id).map(|waiter| waiter.op) {
            Some(WaitingOp::StartAwaitingRate) if self.retry(works, id) => {}
            Some(WaitingOp::Start | WaitingOp::StartAwaitingRate) => self.skip(works, id),
            _ => self.answer(works, id, timeout(works, id.0)),
        }
    }

    pub fn answer(&mut self, works: &mut Works, id: WaiterId, answer: Answer) {
        let Some(Waiter { asker, op, job, .. }) = works.cx.store.waiters.get(&id).cloned() else {
            return;
        };
        self.remove(works, id);
        if op == WaitingOp::Submit {
            self.late_answers.push((id.1, answer.clone()));
            if let (None, Some(reason)) = (&asker.reply_to, answer.refusal()) {
                let call =
                    Json::of(&Named { call: &Call::Submit { job, wait: None }, call_id: None });
                works.cx.reject(call.text().as_bytes(), &reason);
            }
        }
        works.cx.answer(&asker, answer);
    }

    /// With no answer.
    pub fn remove(&mut self, works: &mut Works, id: WaiterId) {
        self.put(works, id, None);
    }

    /// How many calls wait on a work.
    pub fn count(cx: &Context, key: Key) -> usize {
        cx.store.waiters.range(waiting_on(key)).count()
    }

    /// Makes the call again, and returns whether it has now been answered.
    fn retry(&mut self, works: &mut Works, id: WaiterId) -> bool {
        let Some(Waiter { asker, op, job, .. }) = works.cx.store.waiters.get(&id).cloned() else {
            return true;
        };
        let answer = Given::parse(job)
            .and_then(|given| attempt(works, op, &given, &asker, Timing::AfterWait));
        let answer = answer.unwrap_or_else(|refusal| Answer { key: Some(id.0), ..refusal.into() });
        let is_final = answer.status != Status::Waiting;
        if is_final {
            self.answer(works, id, answer);
        }
        is_final
    }

    fn find(&self, cx: &Context, key: Key, asker: &Asker) -> Option<WaiterId> {
        cx.store.waiters.range(waiting_on(key)).next()?;
        Some((key, *self.positions.get(&(key, asker.reply_to.clone()?, asker.call()?))?))
    }

    fn put(&mut self, works: &mut Works, id: WaiterId, waiter: Option<Waiter>) {
        if let Some(new) = &waiter {
            self.index(works, id, new);
        } else if let Some(old) = works.cx.store.waiters.get(&id) {
            self.timeouts.set(id, Time::NEVER);
            position(id, old).inspect(|position| _ = self.positions.remove(position));
            old.asker
                .reply_to
                .iter()
                .for_each(|caller| works.callers.remove_wait(caller, Wait::OnWork(id)));
        }
        works.cx.write(Change::Waiter(id, waiter.map(Box::new)));
    }

    fn index(&mut self, works: &mut Works, id: WaiterId, waiter: &Waiter) {
        self.timeouts.set(id, waiter.until);
        self.positions.extend(position(id, waiter).map(|position| (position, id.1)));
        if let Some(caller) = watched_caller(&works.cx, waiter) {
            works.callers.add_wait(caller, Wait::OnWork(id), works.cx.now);
        }
    }

    /// Whether each waiting call can be found by its resend, and no other.
    #[cfg(test)]
    pub fn check(&self, cx: &Context) -> bool {
        let waiters = cx.store.waiters.iter();
        self.positions == waiters.filter_map(|(id, it)| Some((position(*id, it)?, id.1))).collect()
    }
}

fn waiting_on(key: Key) -> RangeInclusive<WaiterId> {
    (key, 0)..=(key, Token::MAX)
}

fn position(id: WaiterId, waiter: &Waiter) -> Option<(Key, Name, CallId)> {
    Some((id.0, waiter.asker.reply_to.clone()?, waiter.asker.call()?))
}

pub(super) fn check(
    cx: &Context,
    op: WaitingOp,
    given: &Given,
    asker: &Asker,
) -> Result<(), Refusal> {
    if matches!(op, WaitingOp::Request | WaitingOp::Start) {
        check_caller(cx, asker)?;
    }
    match op {
        WaitingOp::Submit | WaitingOp::Start => given.check(cx, op == WaitingOp::Start),
        _ => Ok(()),
    }
}

fn attempt(
    works: &mut Works,
    op: WaitingOp,
    given: &Given,
    asker: &Asker,
    timing: Timing,
) -> Result<Answer, Refusal> {
    match op {
        WaitingOp::Request => works.request(given, asker),
        WaitingOp::Submit => works.submit(given),
        WaitingOp::Start | WaitingOp::StartAwaitingRate => works.start(given, asker, timing),
        WaitingOp::Result => Ok(works.result(given.key)),
    }
}

/// A rival wants the work, so its holder is probed.
fn challenge(works: &mut Works, key: Key, start: Option<WaiterId>) {
    if let Some(claim) = works.get(key).claim() {
        works.callers.challenge(&mut works.cx, &claim.caller, start);
    }
}

fn timeout(works: &Works, key: Key) -> Answer {
    works.answer(Status::Timeout, key, &works.get(key))
}
