//! What goes wrong.

use super::{Simulation, reader::Reader};
use crate::{
    coordinator::rules::{Input, Liveness},
    protocol::Time,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    Crash,
    /// It loses its connections, and keeps what it has read.
    Restart,
    Freeze,
    FreezeAndDepose,
    /// Its records will land behind its successor's.
    DelayAppendsAndDepose,
    LoseAppend,
    DoubleAppend,
    DelaySyncs,
    FailPublishes,
    SkewClock,
    /// The broker says that a live caller is gone.
    FalseDeath,
    /// The same, while no probe gets through.
    FalseDeathUnproved,
    KillCaller,
    LoseCallersNode,
    Reconnect,
    /// A caller's last messages arrive once more.
    Echo,
    DeleteExchange,
    Alarm,
    DeleteInbox,
    SkipOffset,
    FreezeQueues,
    Trim,
    RestartBroker,
    CutPower,
}

/// With how often each strikes.
const FAULTS: [(Fault, usize); 24] = {
    use Fault::*;
    [
        (Crash, 3),
        (Restart, 3),
        (Freeze, 3),
        (FreezeAndDepose, 3),
        (DelayAppendsAndDepose, 3),
        (LoseAppend, 3),
        (DoubleAppend, 3),
        (DelaySyncs, 3),
        (FailPublishes, 3),
        (SkewClock, 3),
        (FalseDeath, 2),
        (FalseDeathUnproved, 2),
        (KillCaller, 10),
        (LoseCallersNode, 2),
        (Reconnect, 5),
        (Echo, 2),
        (DeleteExchange, 1),
        (Alarm, 1),
        (DeleteInbox, 1),
        (SkipOffset, 2),
        (FreezeQueues, 1),
        (Trim, 4),
        (RestartBroker, 1),
        (CutPower, 2),
    ]
};

impl Simulation {
    pub(super) fn strike(&mut self) {
        let world = &mut self.world;
        world.oracle.facts.last_fault = world.now;
        let only = world.profile.only_faults;
        let allowed = FAULTS.iter().filter(|(fault, _)| only.is_empty() || only.contains(fault));
        let faults = Vec::from_iter(allowed.flat_map(|&(fault, weight)| vec![fault; weight]));
        let leader = self.coordinators.iter().position(|it| it.is_leading());
        let any = world.rng.usize(..self.coordinators.len());
        let victim = &mut self.coordinators[leader.filter(|_| !world.one_in(4)).unwrap_or(any)];
        let caller = world.rng.usize(..self.callers.len());
        let name = self.callers[caller].name.clone();
        let fault = world.rng.choice(faults).unwrap();
        match fault {
            Fault::Crash | Fault::Restart => victim.restart(fault == Fault::Restart, world),
            Fault::Freeze => victim.frozen_until = world.within(2_000),
            Fault::FreezeAndDepose => {
                victim.frozen_until = world.within(2_000);
                victim.depose(world);
            }
            Fault::DelayAppendsAndDepose => {
                victim.appends.stalled_until = world.within(1_000);
                victim.depose(world);
            }
            Fault::LoseAppend => drop(victim.appends.pop(Time::NEVER)),
            Fault::DoubleAppend => {
                if let Some(record) = victim.appends.pop(Time::NEVER) {
                    world.broker.append(record.clone(), world.now);
                    world.broker.append(record, world.now);
                }
            }
            Fault::DelaySyncs => victim.syncs.stalled_until = world.within(1_000),
            Fault::FailPublishes => victim.failing_publishes = world.rng.u32(1..5),
            Fault::SkewClock => {
                victim.skew_millis = world.rng.i64(-20_000..20_000);
                world.oracle.facts.has_clock_jumped = true;
            }
            Fault::FalseDeath => self.tell(&Input::CallerGone(name)),
            Fault::FalseDeathUnproved => {
                self.tell(&Input::CallerGone(name.clone()));
                self.tell(&Input::Probed(name, Liveness::Unknown));
            }
            Fault::KillCaller | Fault::LoseCallersNode => {
                self.callers[caller].crash(world);
                world
                    .broker
                    .unreachable
                    .extend((fault == Fault::LoseCallersNode).then(|| name.clone()));
                self.tell(&Input::CallerGone(name));
            }
            Fault::Reconnect => {
                self.callers[caller].reconnect(world);
                self.tell(&Input::CallerGone(name));
            }
            Fault::Echo => self.callers[caller].echo(world),
            Fault::DeleteExchange => world.broker.bound.clear(),
            Fault::Alarm => world.broker.alarm_until = world.within(15_000),
            Fault::DeleteInbox => {
                world.broker.inbox.delete();
                world.oracle.facts.arrivals.clear();
            }
            Fault::SkipOffset => world.broker.offset_gap = 1,
            Fault::FreezeQueues => world.broker.frozen_until = world.within(15_000),
            Fault::Trim => {
                world.oracle.read(&world.broker);
                let needed = world.oracle.needed_from();
                let trimmed = world.broker.stream.partition_point(|(offset, _)| *offset < needed);
                world.broker.retained_from = world.broker.retained_from.max(trimmed);
            }
            Fault::RestartBroker | Fault::CutPower => {
                self.restart_the_broker(fault == Fault::CutPower)
            }
        }
    }

    /// Each coordinator hears it once, twice, or not at all.
    fn tell(&mut self, input: &Input<'static>) {
        for coordinator in &mut self.coordinators {
            for _ in 0..self.world.rng.u32(..3) {
                coordinator.reports.push(self.world.soon(), input.clone());
            }
        }
    }

    fn restart_the_broker(&mut self, is_power_cut: bool) {
        let world = &mut self.world;
        self.callers.iter_mut().for_each(|caller| caller.crash(world));
        // A stream that is lost whole is a case of its own, which `journal::tests` has.
        let (mut reader, mut on_disk) = (Reader::default(), world.broker.on_disk(world.now).iter());
        let may_remember =
            !is_power_cut || on_disk.any(|(offset, bytes)| reader.read(*offset, bytes).is_some());
        for coordinator in &mut self.coordinators {
            coordinator.restart(may_remember && world.rng.bool(), world);
        }
        if is_power_cut {
            world.oracle.read(&world.broker);
            world.broker.cut_power(world.rng.usize(..200), world.now);
            world.oracle.on_power_cut(&world.broker);
        }
    }
}
