//! What holds after any sequence of calls, deaths, waits and failovers.

use std::collections::{BTreeMap, BTreeSet};

use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{Script, job, reply_queue};

const URLS: [&str; 3] = ["a", "b", "c"];
const CALLERS: usize = 4;

#[derive(Clone, Debug)]
enum Move {
    /// A call that can wait: its op, its caller, its work, and its `wait`.
    Ask(&'static str, usize, &'static str, u32),
    /// The holder of a work gives it up with this op.
    Report(&'static str, &'static str),
    Kill(usize),
    Wait(u32),
    FailOver,
}

fn any_move() -> impl Strategy<Value = Move> {
    let pick = |from: &'static [&'static str]| prop::sample::select(from);
    prop_oneof![
        6 => (pick(&["request", "submit", "start", "result"]), 0..CALLERS, pick(&URLS), 0..90_u32)
            .prop_map(|(op, caller, url, wait)| Move::Ask(op, caller, url, wait)),
        3 => (pick(&["queued", "release", "done"]), pick(&URLS)).prop_map(|(op, url)| Move::Report(op, url)),
        1 => (0..CALLERS).prop_map(Move::Kill),
        1 => (1..40_u32).prop_map(Move::Wait),
        1 => Just(Move::FailOver),
    ]
}

/// The callers' side, from nothing but what they are told.
struct Fleet {
    script: Script,
    /// Each comes back under a new name.
    lives: [u32; CALLERS],
    /// By correlation id: who asked, and about what.
    unanswered: BTreeMap<String, (String, &'static str)>,
    /// By token. Only the claims of live callers.
    claims: BTreeMap<u64, Claim>,
}

struct Claim {
    caller: String,
    url: &'static str,
    is_run: bool,
}

impl Fleet {
    fn play(moves: Vec<Move>, check: impl Fn(&mut Fleet)) -> Fleet {
        let (unanswered, claims) = (BTreeMap::new(), BTreeMap::new());
        let mut fleet = Fleet { script: Script::new(), lives: [0; CALLERS], unanswered, claims };
        for next in moves {
            fleet.make(next);
            assert_eq!(fleet.script.rules.check(), Ok(()));
            check(&mut fleet);
        }
        fleet
    }

    fn name(&self, caller: usize) -> String {
        format!("{caller}-{}", self.lives[caller])
    }

    fn make(&mut self, next: Move) {
        let job = |url| json!({"url": url, "fresh_for": 5, "queue": "warrener.work.default"});
        match next {
            Move::Ask(op, caller, url, wait) => {
                let mut call = json!({"op": op, "job": job(url)});
                if op != "start" {
                    call["wait"] = wait.into();
                }
                let id = self.script.send(&self.name(caller), call);
                self.unanswered.insert(id, (self.name(caller), url));
            }
            Move::Report(op, url) => {
                let fits =
                    |_: &u64, it: &mut Claim| it.url == url && !(op == "queued" && it.is_run);
                if let Some((token, claim)) = self.claims.extract_if(.., fits).next() {
                    self.script
                        .send(&claim.caller, json!({"op": op, "job": job(url), "token": token}));
                }
            }
            Move::Kill(caller) => {
                let name = self.name(caller);
                self.lives[caller] += 1;
                self.claims.retain(|_, claim| claim.caller != name);
                self.unanswered.retain(|_, (asker, _)| *asker != name);
                self.script.kill(&name);
            }
            Move::Wait(seconds) => self.script.wait(&seconds.to_string()),
            Move::FailOver => self.script.fail_over(),
        }
        self.listen();
    }

    fn listen(&mut self) {
        let script = &mut self.script;
        for (id, (caller, url)) in
            self.unanswered.extract_if(.., |id, _| !script.answer(id).is_null())
        {
            let answer = script.answer(&id);
            let is_run = answer["status"] == "run";
            if is_run {
                // A start shows that the request's job was published.
                self.claims.retain(|_, claim| claim.url != url || claim.is_run);
            }
            self.claims.extend(
                answer["token"].as_u64().map(|token| (token, Claim { caller, url, is_run })),
            );
        }
        for notice in script.notices.drain(..) {
            self.claims.remove(&notice["token"].as_u64().unwrap());
        }
    }
}

/// Starts from a sound call, so that the damage lands beyond the JSON parser too.
fn damaged_call() -> impl Strategy<Value = Vec<u8>> {
    let job = json!({"url": "http://h/#!x", "delay": "1s", "raw": {"body": "AA==", "headers": {"h": "v"}}});
    let sound = json!([
        {"op": "submit", "job": job, "wait": 1.5, "call_id": "c"},
        {"op": "group", "id": "g", "jobs": [job], "then": {"url": "t", "at": "2030-01-01T00:00:00Z"}},
        {"op": "schedule", "name": "s", "cron": "*/5 1-3 L * 5#2", "zone": "Asia/Tokyo", "job": job},
        {"op": "limit", "lane": "h", "rate": 1e-9, "concurrency": 1},
        {"op": "start", "job": {"url": "http://h/", "ticket": "9007199254740991", "run_for": 1e9}},
    ]);
    let byte = prop_oneof![any::<u8>(), b'0'..=b'9'];
    prop::collection::vec((any::<prop::sample::Index>(), byte), 0..3).prop_map(move |edits| {
        let mut bytes = sound.to_string().into_bytes();
        edits.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        bytes
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_key_never_has_two_holders(moves in prop::collection::vec(any_move(), 0..50)) {
        Fleet::play(moves, |fleet| {
            let urls: BTreeSet<_> = fleet.claims.values().map(|claim| claim.url).collect();
            assert_eq!(urls.len(), fleet.claims.len());
        });
    }

    #[test]
    fn every_waiter_is_answered_once(moves in prop::collection::vec(any_move(), 0..50)) {
        let mut fleet = Fleet::play(moves, |_| {});
        fleet.make(Move::Wait(90));
        prop_assert_eq!(fleet.unanswered, BTreeMap::new());
        fleet.script.answers.remove("repeat");
        prop_assert!(fleet.script.answers.values().all(|answers| answers.len() == 1));
        prop_assert!(fleet.script.journal.waiters.is_empty());
    }

    #[test]
    fn a_dead_caller_holds_nothing(moves in prop::collection::vec(any_move(), 0..50)) {
        Fleet::play(moves, |fleet| {
            let living: Vec<_> = (0..CALLERS).map(|it| json!(reply_queue(&fleet.name(it)))).collect();
            for url in URLS {
                let answer = fleet.script.call("ok", json!({"op": "inspect", "job": job(url)}));
                assert!(answer["holder"].is_null() || living.contains(&answer["holder"]), "{answer}");
            }
        });
    }

    #[test]
    fn any_bytes_get_an_answer(body in prop_oneof![any::<Vec<u8>>(), damaged_call(), damaged_call()]) {
        let mut script = Script::new();
        let id = script.send_bytes("anyone", &body);
        script.wait("2s");
        prop_assert_ne!(script.answer(&id), Value::Null);
        prop_assert_eq!(script.rules.check(), Ok(()));
    }
}
