//! A seeded simulator: real replicas, rules, journal and client bookkeeping, on a model broker.
//!
//! An [`oracle`] reads the journal by rules of its own, and checks every change and every answer.
//! `scripts/simulate` runs many seeds, or replays one.

mod broker;
mod caller;
mod coordinator;
mod endings;
mod facts;
mod faults;
mod gate;
mod lanes;
mod model;
mod oracle;
mod pipe;
mod planted;
mod profile;
mod quotas;
mod read_back;
mod reader;
mod state;
mod workload;

use std::{
    collections::BTreeMap,
    env,
    ops::Range,
    time::{Duration, Instant},
};

use broker::Broker;
use caller::{Caller, Role};
use coordinator::Coordinator;
use fastrand::Rng;
use faults::Fault;
use oracle::Oracle;
pub(crate) use planted::{Planted, break_if_poison};
use profile::Profile;

use crate::protocol::{Span, Time};

const BEGINNING: Time = Time(1_800_000_000_000);
/// Calls and faults come for this long...
const BUSY_FOR: Span = Span::seconds(10);
/// ...and then everything must come to rest within this.
const SETTLE_WITHIN: Span = Span::seconds(1_200);
const QUICK_SEEDS: Range<u64> = 0..28;
/// A planted fault shows within this many seeds.
const PROVOKED_WITHIN: usize = 12;

/// What every actor can reach.
struct World {
    now: Time,
    /// What the client's tracker takes for [`BEGINNING`].
    began: Instant,
    profile: Profile,
    rng: Rng,
    broker: Broker,
    oracle: Oracle,
}

impl World {
    fn instant(&self) -> Instant {
        self.began + Duration::from(self.now - BEGINNING)
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn within(&mut self, millis: u64) -> Time {
        self.now + Span(self.rng.u64(..=millis))
    }

    /// When something sent now arrives: mostly at once, now and then much later.
    fn soon(&mut self) -> Time {
        let longest = if self.one_in(50) { 300 } else { 10 };
        self.within(longest)
    }
}

struct Simulation {
    world: World,
    coordinators: Vec<Coordinator>,
    callers: Vec<Caller>,
}

impl Simulation {
    fn new(seed: u64, profile: Profile) -> Simulation {
        let (rng, oracle, broker) = (Rng::with_seed(seed), Oracle::new(profile), Broker::default());
        let mut world =
            World { now: BEGINNING, began: Instant::now(), profile, rng, broker, oracle };
        let coordinators = (0..world.rng.usize(1..=3)).map(|n| Coordinator::new(n, &mut world));
        let coordinators = coordinators.collect();
        let workers = (0..3).map(|n| if n < profile.takers { Role::Taker } else { Role::Consumer });
        let producers = [Role::Producer, Role::Producer, Role::PlainProducer];
        let roles = producers
            .into_iter()
            .chain(workers)
            .chain((profile.takers == 3).then_some(Role::OwnConsumer));
        let mut callers = Vec::from_iter(roles.map(|role| Caller::new(role, &mut world)));
        workload::add_gate(&mut callers[1], &world);
        if profile.has_quotas {
            workload::add_quotas(&mut callers[0], &world);
        }
        if profile.has_floods {
            workload::flood(&mut callers[0], &world);
        }
        Simulation { world, coordinators, callers }
    }

    /// Returns the world at rest, or the first invariant that broke.
    fn run(mut self) -> Result<World, String> {
        while self.world.now < BEGINNING + BUSY_FOR {
            if self.world.profile.fault_odds.is_some_and(|odds| self.world.one_in(odds)) {
                self.strike();
            }
            if self.world.one_in(4) {
                let producer = self.world.rng.usize(..3);
                workload::make_call(&mut self.callers[producer], &mut self.world);
            }
            if self.world.one_in(20) {
                workload::publish_to_gate(&mut self.world);
            }
            self.round(Span(10))?;
        }
        while !self.is_at_rest() {
            if self.world.now > BEGINNING + SETTLE_WITHIN {
                let busy = Vec::from_iter(self.callers.iter().filter_map(Caller::open_calls));
                let (copies, rows) =
                    (self.world.broker.copies.len(), self.world.oracle.unfinished());
                let gated =
                    Vec::from_iter(self.world.broker.gate.iter().flat_map(|it| it.queued()));
                return Err(format!(
                    "never came to rest:\n{copies} copies, {gated:?}, {busy:?}, {rows:#?}"
                ));
            }
            workload::wind_down(&mut self.callers[0], &mut self.world);
            self.round(Span(40))?;
        }
        self.world.oracle.check_ending(&self.world.broker);
        self.coordinators.iter().for_each(|it| it.compare_with(&mut self.world.oracle));
        self.world.oracle.verdict().map(|()| self.world)
    }

    fn round(&mut self, length: Span) -> Result<(), String> {
        let world = &mut self.world;
        world.now = world.now + length;
        world.broker.land_late_records(world.now);
        for coordinator in &mut self.coordinators {
            coordinator.step(world);
        }
        for caller in &mut self.callers {
            caller.step(world);
        }
        world.oracle.read(&world.broker);
        world.oracle.check_moment(&world.broker, world.now);
        world.oracle.verdict()
    }

    fn is_at_rest(&self) -> bool {
        // A small store may stay full for good.
        let is_gate_done = self.world.profile.has_small_store
            || self.world.broker.gate.as_ref().is_none_or(|gate| gate.is_empty());
        is_gate_done
            && self.callers.iter().all(Caller::is_idle)
            && self.coordinators.iter().all(|it| it.is_at_rest(&self.world))
            && self.world.broker.is_drained()
            && !self.world.oracle.is_cut()
            && self.world.oracle.unfinished().is_empty()
    }
}

/// Names the seed even if the product panics.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("replay this with: scripts/simulate {0} {0}", self.0);
        }
    }
}

/// From `SIMULATE=FIRST-LAST`.
fn seeds() -> Range<u64> {
    env::var("SIMULATE").map_or(QUICK_SEEDS, |seeds| {
        let (first, last) = seeds.split_once('-').unwrap();
        first.parse().unwrap()..last.parse::<u64>().unwrap() + 1
    })
}

#[test]
fn every_invariant_holds_under_faults() {
    let mut seen = BTreeMap::<_, usize>::new();
    let mut failed = Vec::new();
    for seed in seeds().map(Seed) {
        match Simulation::new(seed.0, Profile::of(seed.0)).run() {
            Ok(world) => {
                let tally = world.oracle.tally(&world.broker).into_iter();
                tally.for_each(|(what, n)| *seen.entry(what).or_default() += n);
            }
            Err(breach) => {
                eprintln!("{breach}\nreplay this with: scripts/simulate {0} {0}", seed.0);
                failed.push(seed.0);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds break an invariant: {failed:?}");
    println!("{seen:#?}");
    // Invariants hold all too easily where nothing happens.
    assert!(seeds().count() < QUICK_SEEDS.count() || seen.values().all(|count| *count > 0));
}

#[test]
fn a_seed_replays_exactly() {
    let journal = || Simulation::new(7, Profile::of(7)).run().unwrap().broker.stream;
    assert!(journal() == journal());
}

#[test]
fn a_call_that_breaks_an_invariant_is_set_aside_and_nothing_else_is_lost() {
    for seed in [0, 4, 6] {
        let run = || {
            Simulation::new(seed, Profile { takers: 1, ..Profile::struck_by(&[Fault::Trim], 100) })
                .run()
        };
        let facts = Planted::BreakOnPoison.during(run).unwrap().oracle.facts;
        assert!(facts.broken_leaders > 0 && facts.broken_leaders == facts.calls_set_aside);
    }
}

/// Each planted fault, with the first seed to try, a kind of run that provokes it, and the breach that
/// it must cause. That kind of run must be sound without the fault.
macro_rules! caught {
    ($($test:ident: $fault:ident from $first:literal, $profile:expr, $breach:literal;)*) => {$(
        #[test]
        fn $test() {
            let breach = |seed| Simulation::new(seed, $profile).run().err();
            let shows_it = |seed: &u64| {
                let first_line = |it: String| it.lines().next().map(str::to_owned);
                let found = Planted::$fault.during(|| breach(*seed)).and_then(first_line);
                println!("seed {seed}: {found:?}");
                found.is_some_and(|it| it.contains($breach))
            };
            let seed = ($first..).take(PROVOKED_WITHIN).find(shows_it).expect("no seed shows it");
            assert_eq!(breach(seed), None);
        }
    )*};
}

caught! {
    a_journal_without_its_epoch_check_is_caught: NoEpochCheck from 3,
        Profile::struck_by(&[Fault::DelayAppendsAndDepose], 50), "a new leader lacks a committed change";
    answering_before_the_read_back_is_caught: AnswerBeforeReadBack from 0,
        Profile::default(), "not in the journal";
    answering_before_the_sync_is_caught: AnswerBeforeSync from 0,
        Profile::struck_by(&[Fault::DelaySyncs, Fault::CutPower], 40), "lacks a committed change";
    a_client_that_keeps_a_late_grant_is_caught: KeepLateGrants from 0,
        Profile::struck_by(&[Fault::Echo], 3), "never came to rest";
    a_deadline_that_overtakes_a_report_is_caught: ExpireUnheard from 11,
        Profile { has_deadlines: true, ..Profile::struck_by(&[Fault::Freeze], 150) }, "revoked after its report";
    results_that_do_not_make_way_are_caught: KeepDetails from 0,
        Profile { has_small_store: true, ..Profile::default() }, "the store has grown";
    believing_a_frozen_queue_is_empty_is_caught: BelieveFalseZero from 0,
        Profile { has_short_queued_for: true, ..Profile::struck_by(&[Fault::FreezeQueues], 100) }, "vanished unfinished";
    a_client_that_does_not_number_its_messages_is_caught: DropSequence from 0,
        Profile::struck_by(&[Fault::Reconnect, Fault::Crash], 10), "a call was applied twice";
    retries_that_wait_behind_new_jobs_are_caught: RetriesLast from 0,
        Profile { has_floods: true, takers: 3, ..Profile::default() }, "a retry did not get its turn";
    a_gate_that_acks_before_the_commit_is_caught: AckGatedEarly from 0,
        Profile::struck_by(&[Fault::Crash, Fault::LoseAppend], 40), "never passed";
    a_leader_that_forgets_what_was_spent_is_caught: ForgetSpent from 2,
        Profile { has_quotas: true, ..Profile::struck_by(&[Fault::Crash], 100) }, "allowance was passed";
    trusting_an_append_that_failed_is_caught: TrustFailedAppend from 0,
        Profile::struck_by(&[Fault::FailPublishes], 40), "the history lacks an ending";
}
