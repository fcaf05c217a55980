//! Works, jobs and the leader's state, described for people.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{
    redact,
    text::{counted, moment, relative, rough, shell_word, shorten},
};
use crate::protocol::{
    Answer, Namespace, Span, State,
    listing::{Attempt, FirstJob, Overview, Unserved},
    transfer::{Drain, Phase},
};

/// The fields of a job that make its key. It serializes as such a job.
#[skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkName {
    pub url: String,
    pub worker: Option<String>,
    pub processor: Option<String>,
    #[serde(default)]
    pub exact: bool,
}

impl WorkName {
    /// The arguments that name this work on a command line.
    fn arguments(&self) -> String {
        let flag = |name, value: &String| format!("--{name}={} ", shell_word(value));
        let mut words = String::new();
        words.extend(self.worker.iter().map(|worker| flag("worker", worker)));
        words.extend(self.processor.iter().map(|processor| flag("processor", processor)));
        words.extend(self.exact.then_some("--exact "));
        words.extend(self.url.starts_with('-').then_some("-- "));
        words + &shell_word(&redact::text(&self.url))
    }
}

/// An answer to `inspect` as labelled facts, which end with the commands that change them.
pub(crate) fn explain(
    answer: &Answer,
    namespace: &Namespace,
    work: &WorkName,
) -> Vec<(&'static str, Option<String>)> {
    let state = answer.work_state().unwrap_or(State::Absent);
    let mut facts = vec![
        ("State", Some(format!("{state}: {}", meaning(state)))),
        ("Reason", answer.reason.as_deref().map(|reason| held_for(reason).into())),
        ("Behind", answer.behind.as_deref().map(first_job)),
        ("Since", answer.since.map(moment)),
        ("Until", answer.until.map(moment)),
        ("Fresh until", answer.fresh_until.map(moment)),
        ("Holder", answer.holder.clone()),
        ("In line", answer.waiters.filter(|&count| count > 0).map(|count| counted(count, "call"))),
        ("Attempt", answer.attempt.map(|attempt| attempt.to_string())),
        ("Lane", answer.lane.clone()),
        ("Queue", answer.queue.clone()),
        ("Error", answer.error.as_deref().map(redact::text)),
    ];
    for (index, attempt) in answer.attempts.iter().flatten().rev().enumerate() {
        let label = if index == 0 { "Attempts" } else { "" };
        facts.push((label, Some(describe_attempt(attempt, namespace))));
    }
    facts.push(("Key", answer.key.map(|key| key.to_string())));

    let program = match namespace == &Namespace::default() {
        true => "warrener".into(),
        false => format!("warrener --namespace={namespace}"),
    };
    let command = |verb: &str| Some(format!("{program} {verb} {}", work.arguments()));
    let lane = answer.lane.as_deref().filter(|_| answer.reason.is_some());
    facts.push((
        "See its lane",
        lane.map(|lane| format!("{program} lanes -- {}", shell_word(lane))),
    ));
    facts.push(match state {
        State::Absent => ("To run it", command("submit")),
        State::Done => ("To free it", command("forget")),
        State::Dead => ("To run it again", command("dead replay")),
        _ => ("To free it", command("cancel")),
    });
    facts
}

/// As in "event:7 of mail, held (delay), due in 2h".
pub(crate) fn first_job(FirstJob { url, worker, state, reason, until, .. }: &FirstJob) -> String {
    let mut words = format!("{} of {worker}, {state}", shorten(&redact::text(url), 80));
    words.extend(reason.as_ref().map(|reason| format!(" ({reason})")));
    words.extend(until.map(|until| format!(", due {}", relative(until))));
    words
}

/// A kind that has jobs and no worker, as a cause and its cure.
pub(crate) fn unserved(Unserved { worker, waiting }: &Unserved) -> (String, &'static str) {
    let cause =
        format!("the kind {worker} has {} waiting, and no worker", counted(*waiting, "job"));
    (cause, "start one, or check how producers spell it")
}

/// As in "5s ago, took 120ms on 4f2a: HTTP 503". A publish that failed has no worker.
fn describe_attempt(
    Attempt { at, took, caller, error }: &Attempt,
    namespace: &Namespace,
) -> String {
    let mut words = relative(*at);
    words.extend(took.map(|took| match took < Span::seconds(10) {
        true => format!(", took {}ms", took.0),
        false => format!(", took {}", rough(took)),
    }));
    let prefix = namespace.reply_queue("");
    words.extend(caller.as_deref().map(|it| format!(" on {}", it.trim_start_matches(&prefix))));
    let outcome = error.as_deref().map_or("done".into(), |it| shorten(&redact::text(it), 200));
    format!("{words}: {outcome}")
}

fn held_for(reason: &str) -> &str {
    match reason {
        "turn" => "it waits in the coordinator for its lane's turn",
        "delay" => "its time has not come",
        "backoff" => "it is backing off after a setback",
        "paused" => "its lane or its kind is paused",
        "limit" => "it waits for its lane's rate, concurrency or order",
        "revoked" => "a revoked run of it may not have stopped yet",
        newer => newer,
    }
}

fn meaning(state: State) -> &'static str {
    match state {
        State::Absent => {
            "nothing is known of it under this worker and processor, so it would be accepted"
        }
        State::Requested => "a producer may enqueue it, and has not yet said that it did",
        State::Queued => "it waits for a worker",
        State::Held => "the coordinator keeps it back for now",
        State::Running => "a worker has it",
        State::Done => "it is refused as a duplicate while it is fresh",
        State::Dead => "it was given up on, and is refused as a duplicate while it is fresh",
    }
}

pub(crate) fn closed(Drain { to, phase }: &Drain) -> String {
    format!(
        "it {} drained to {to}",
        if *phase == Phase::Finished { "has been" } else { "is being" }
    )
}

pub(crate) fn stored(overview: &Overview) -> String {
    let (used, limit) = (overview.stored_bytes, overview.max_stored_bytes);
    let percent = used.saturating_mul(100) / limit.max(1);
    format!("{} of {} ({percent}%)", ByteSize(used), ByteSize(limit))
}

/// They take room, and no count of works shows them.
pub(crate) fn remembered(overview: &Overview) -> Option<String> {
    let works = super::text::counted(overview.remembered, "ended job");
    (overview.remembered > 0)
        .then(|| format!("with {works}, remembered for about an hour so that no late copy runs"))
}
