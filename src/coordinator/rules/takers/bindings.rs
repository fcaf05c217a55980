//! Which callers are bound to which kinds' exchanges. The broker lets only a user who may read a
//! kind's queue bind to its exchange, so a binding is the right to take that kind's jobs.

use std::collections::BTreeMap;

use crate::{
    coordinator::{
        rules::{context::Context, io::Inquiry, timers::Timers},
        store::Name,
    },
    protocol::{Span, Time},
};

/// After this long with no take and no claim, a caller is checked again.
const REMEMBER_FOR: Span = Span::seconds(60);

/// Each is a queue, and a caller.
#[derive(Default)]
pub(super) struct Bindings {
    /// `false` while the broker is being asked.
    known: BTreeMap<(Name, Name), bool>,
    expiries: Timers<(Name, Name)>,
}

impl Bindings {
    pub fn is_bound(&self, caller: &Name, queue: &Name) -> bool {
        self.known.get(&(queue.clone(), caller.clone())) == Some(&true)
    }

    /// Asks the broker, unless that is under way.
    pub fn check(&mut self, cx: &mut Context, caller: &Name, queue: &Name) {
        let id = (queue.clone(), caller.clone());
        if self.known.insert(id.clone(), false) != Some(false) {
            self.expiries.set(id, Time::NEVER);
            cx.inquire(Inquiry::Binding { caller: caller.clone(), queue: queue.clone() });
        }
    }

    pub fn on_checked(&mut self, now: Time, caller: &Name, queue: &Name, is_bound: Option<bool>) {
        let id = (queue.clone(), caller.clone());
        if is_bound == Some(true) {
            self.known.insert(id.clone(), true);
            self.expiries.set(id, now + REMEMBER_FOR);
        } else {
            self.known.remove(&id);
            self.expiries.set(id, Time::NEVER);
        }
    }

    pub fn callers<'a>(&'a self, queue: &'a Name) -> impl Iterator<Item = &'a Name> {
        let onward = self.known.range((queue.clone(), Name::default())..);
        onward.take_while(move |((of, _), _)| of == queue).map(|((_, caller), _)| caller)
    }

    pub fn deadline(&self) -> Time {
        self.expiries.next()
    }

    pub fn forget_unused(&mut self, now: Time, is_in_use: impl Fn(&Name) -> bool) {
        match self.expiries.pop_due(now) {
            Some(id) if is_in_use(&id.1) => self.expiries.set(id, now + REMEMBER_FOR),
            Some(id) => drop(self.known.remove(&id)),
            None => {}
        }
    }
}
