//! Whose turn it is in one queue.
//!
//! Turns follow start-time fair queueing. Each lane has a virtual time that moves on with every
//! job, more slowly the greater its weight, and the lane that is furthest behind goes next.

use std::collections::BTreeSet;

use super::backlog::{LaneQueue, include};
use crate::coordinator::store::Name;

/// The virtual time that one job takes in a lane of weight 1.
const ROUND: u64 = 1 << 16;

#[derive(Default)]
pub(super) struct Rotation {
    /// The lanes that may have a job to go, by virtual time.
    ready_lanes: BTreeSet<(u64, Name)>,
    /// The ready lanes that are unlimited.
    ready_unlimited: BTreeSet<(u64, Name)>,
    /// The virtual time of the last job to go.
    clock: u64,
}

impl Rotation {
    /// For a lane that is new here, or has just had its turn: after those that are waiting.
    pub fn next_virtual_time(&self, weight: u32) -> u64 {
        self.clock + ROUND / u64::from(weight)
    }

    /// Returns the lane's next virtual time. One that has rested goes first, but saves up no turns.
    pub fn take_turn(&mut self, virtual_time: u64, weight: u32) -> u64 {
        self.clock = self.clock.max(virtual_time);
        self.next_virtual_time(weight)
    }

    /// Call this with `false` before the lane queue's virtual time changes, or whether it is unlimited.
    pub fn set_ready(&mut self, lane: &Name, lane_queue: &mut LaneQueue, is_ready: bool) {
        if std::mem::replace(&mut lane_queue.is_ready, is_ready) != is_ready {
            include(&mut self.ready_lanes, (lane_queue.virtual_time, lane.clone()), is_ready);
            if lane_queue.is_unlimited {
                include(
                    &mut self.ready_unlimited,
                    (lane_queue.virtual_time, lane.clone()),
                    is_ready,
                );
            }
        }
    }

    pub fn first_ready(&self) -> Option<&Name> {
        self.ready_lanes.first().map(|(_, lane)| lane)
    }

    pub fn has_ready_lane_beside(&self, lane: &Name) -> bool {
        self.ready_lanes.iter().any(|(_, other)| other != lane)
    }

    pub fn first_unlimited(&self) -> Option<&Name> {
        self.ready_unlimited.first().map(|(_, lane)| lane)
    }
}

#[test]
fn lanes_get_turns_by_weight_and_one_that_has_rested_saves_none_up() {
    let (mut rotation, mut served) = (Rotation::default(), String::new());
    let weight = |lane: &str| if lane == "b" { 2 } else { 1 };
    let rested = rotation.next_virtual_time(1);
    for lane in ["a", "b"] {
        rotation.ready_lanes.insert((rotation.next_virtual_time(weight(lane)), lane.into()));
    }
    for step in 0..14 {
        if step == 9 {
            rotation.ready_lanes.insert((rested, "r".into()));
        }
        let (turn, lane) = rotation.ready_lanes.pop_first().unwrap();
        let next = rotation.take_turn(turn, weight(&lane));
        rotation.ready_lanes.insert((next, lane.clone()));
        served += &lane;
    }
    assert_eq!(served, "babbabbabrbabr");
}
