//! What goes wrong.

use super::{Simulation, reader::Reader};
use crate::{
    coordinator::rules::{Input, Liveness},
    protocol::Time,
};

impl Simulation {
    pub(super) fn strike(&mut self) {
        self.world.oracle.facts.last_fault = self.world.now;
        match self.world.rng.u32(..10) {
            0..5 => self.strike_a_coordinator(),
            5..8 => self.strike_a_caller(),
            _ => self.strike_the_broker(),
        }
    }

    fn strike_a_coordinator(&mut self) {
        let world = &mut self.world;
        let leader = self.coordinators.iter().position(|it| it.is_leading());
        let any = world.rng.usize(..self.coordinators.len());
        let victim = &mut self.coordinators[leader.filter(|_| !world.one_in(4)).unwrap_or(any)];
        let depose = |world: &mut super::World, consumer: Option<u64>| {
            consumer.into_iter().for_each(|consumer| world.broker.inbox.leave(consumer));
        };
        match world.rng.u32(..10) {
            kind @ (0 | 1) => victim.restart(kind == 1, world),
            2 => victim.frozen_until = world.within(2_000),
            3 => {
                victim.frozen_until = world.within(2_000);
                depose(world, victim.consumer);
            }
            4 => {
                // Its records will land behind its successor's.
                victim.appends.stalled_until = world.within(1_000);
                depose(world, victim.consumer);
            }
            5 => drop(victim.appends.pop(Time::NEVER)),
            6 => {
                if let Some(record) = victim.appends.pop(Time::NEVER) {
                    world.broker.append(record.clone(), world.now);
                    world.broker.append(record, world.now);
                }
            }
            8 => victim.syncs.stalled_until = world.within(1_000),
            7 => victim.failing_publishes = world.rng.u32(1..5),
            _ => {
                victim.skew_millis = world.rng.i64(-20_000..20_000);
                world.oracle.facts.has_clock_jumped = true;
            }
        }
    }

    /// Its event may be lost, doubled, or false.
    fn strike_a_caller(&mut self) {
        let world = &mut self.world;
        let victim = world.rng.usize(..self.callers.len());
        let name = self.callers[victim].name.clone();
        let kind = world.rng.u32(..8);
        if kind > 1 {
            self.callers[victim].crash(world);
        }
        if kind == 2 {
            world.broker.unreachable.insert(name.clone());
        }
        for coordinator in &mut self.coordinators {
            for _ in 0..world.rng.u32(..3) {
                coordinator.reports.push(world.soon(), Input::CallerGone(name.clone()));
            }
            if kind == 0 {
                coordinator
                    .reports
                    .push(world.soon(), Input::Probed(name.clone(), Liveness::Unknown));
            }
        }
    }

    fn strike_the_broker(&mut self) {
        let world = &mut self.world;
        match world.rng.u32(..12) {
            0 => world.broker.alarm_until = world.within(15_000),
            1 => {
                world.broker.inbox.delete();
                world.oracle.facts.arrivals.clear();
            }
            2 | 3 => world.broker.offset_gap = 1,
            4 => world.broker.frozen_until = world.within(15_000),
            5..9 => {
                world.oracle.read(&world.broker);
                let needed = world.oracle.needed_from();
                let trimmed = world.broker.stream.partition_point(|(offset, _)| *offset < needed);
                world.broker.retained_from = world.broker.retained_from.max(trimmed);
            }
            kind => self.restart_the_broker(kind > 9),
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
