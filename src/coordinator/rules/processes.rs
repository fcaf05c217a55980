//! The processes that work each kind, idle ones too. Each says `hello` every ten seconds, so
//! nothing is stored, and a new leader knows them all again within that time.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use crate::{
    coordinator::{
        rules::{callers::caller, context::Context, timers::Timers},
        store::{Asker, Name},
    },
    protocol::{ErrorCode, Refusal, Span, Time, check_name, check_worker},
};

/// Two missed calls, and some time to spare.
const SILENT_FOR: Span = Span::seconds(25);
const MAX_PROCESSES: usize = 100_000;

#[derive(Default)]
pub(crate) struct Processes {
    /// By kind, and then by caller.
    kinds: BTreeMap<Name, BTreeMap<Name, Process>>,
    /// Each caller, with each kind that it works.
    callers: BTreeSet<(Name, Name)>,
    expiries: Timers<(Name, Name)>,
}

pub(crate) struct Process {
    /// Its host and process id, as it gave them.
    pub name: String,
    pub concurrency: Option<u32>,
}

impl Processes {
    pub fn hello(
        &mut self,
        cx: &Context,
        asker: &Asker,
        kind: &str,
        name: String,
        concurrency: Option<u32>,
    ) -> Result<(), Refusal> {
        check_worker(kind).and(check_name("process", &name))?;
        let caller = caller(cx, asker)
            .ok_or_else(|| Refusal::bad("`hello` needs a reply queue; name one in `reply_to`"))?;
        self.forget_silent(cx.now);
        let id = (caller.clone(), Name::from(kind));
        if self.callers.len() == MAX_PROCESSES && !self.callers.contains(&id) {
            let message = "100,000 workers are listed already; this one works, but is not listed";
            return Err(Refusal::new(ErrorCode::Full, message));
        }
        let process = Process { name, concurrency };
        self.kinds.entry(id.1.clone()).or_default().insert(caller.clone(), process);
        self.expiries.set(id.clone(), cx.now + SILENT_FOR);
        self.callers.insert(id);
        Ok(())
    }

    /// If it is alive after all, its next `hello` lists it again.
    pub fn on_caller_gone(&mut self, caller: &Name) {
        let ids: Vec<_> = self.ids_of(caller).cloned().collect();
        ids.into_iter().for_each(|id| self.forget(id));
    }

    /// Call this before reading. It needs no deadline, since only readers would notice.
    pub fn forget_silent(&mut self, now: Time) {
        while let Some(id) = self.expiries.pop_due(now) {
            self.forget(id);
        }
    }

    pub fn of_caller(&self, caller: &Name) -> Option<&Process> {
        self.kinds.get(&self.ids_of(caller).next()?.1)?.get(caller)
    }

    pub fn of_kind(&self, kind: &str) -> impl Iterator<Item = (&Name, &Process)> + use<'_> {
        self.kinds.get(kind).into_iter().flatten()
    }

    pub fn names_after(&self, after: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.kinds.range::<str, _>((Bound::Excluded(after), Bound::Unbounded)).map(|it| &**it.0)
    }

    fn ids_of(&self, caller: &Name) -> impl Iterator<Item = &(Name, Name)> {
        let onward = self.callers.range((caller.clone(), Name::default())..);
        onward.take_while(move |(other, _)| other == caller)
    }

    fn forget(&mut self, id: (Name, Name)) {
        let (caller, kind) = &id;
        if let Some(processes) = self.kinds.get_mut(kind)
            && processes.remove(caller).is_some()
            && processes.is_empty()
        {
            self.kinds.remove(kind);
        }
        self.callers.remove(&id);
        self.expiries.set(id, Time::NEVER);
    }
}
