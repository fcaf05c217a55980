//! `warrener why`: `inspect`, in words.

use anyhow::Result;
use serde::Serialize;

use super::{
    Coordinator, Global, Output,
    output::{counted, moment, relative, shell_word},
    template::Naming,
};
use crate::protocol::{Answer, Call, Namespace, State};

/// Say where a work stands, why, and what would free it
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  warrener why --worker crawler https://example.org/
  warrener why --json invoice:42")]
pub(crate) struct Args {
    /// The URL, in any spelling of it
    url: String,
    #[command(flatten)]
    naming: Naming,
}

#[derive(Serialize)]
struct Inspected<'a> {
    #[serde(flatten)]
    answer: &'a Answer,
    url: &'a str,
}

impl Args {
    pub(super) async fn run(self, global: &Global) -> Result<()> {
        let job = self.naming.template()?.url(&self.url);
        let answer = Coordinator::once(global, Call::Inspect { job }).await?;
        let facts = explain(&answer, &global.namespace, &self.naming, &self.url);
        Output::new(global).describe(&Inspected { answer: &answer, url: &self.url }, &facts)
    }
}

/// An answer to `inspect` as labelled facts, which end with the commands that change them.
pub(super) fn explain(
    answer: &Answer,
    namespace: &Namespace,
    naming: &Naming,
    url: &str,
) -> Vec<(&'static str, Option<String>)> {
    let state = answer.work_state().unwrap_or(State::Absent);
    let mut facts = vec![
        ("State", Some(format!("{state}: {}", meaning(state)))),
        ("Reason", answer.reason.as_deref().map(|reason| held_for(reason).into())),
        ("Since", answer.since.map(moment)),
        ("Until", answer.until.map(moment)),
        ("Fresh until", answer.fresh_until.map(moment)),
        ("Holder", answer.holder.clone()),
        ("In line", answer.waiters.filter(|&count| count > 0).map(|count| counted(count, "call"))),
        ("Attempt", answer.attempt.map(|attempt| attempt.to_string())),
        ("Lane", answer.lane.clone()),
        ("Queue", answer.queue.clone()),
        ("Error", answer.error.clone()),
    ];
    for (index, setback) in answer.setbacks.iter().flatten().rev().enumerate() {
        let label = if index == 0 { "Setbacks" } else { "" };
        facts.push((label, Some(format!("{}: {}", relative(setback.at), setback.error))));
    }
    facts.push(("Key", answer.key.map(|key| key.to_string())));

    let program = match namespace == &Namespace::default() {
        true => "warrener".into(),
        false => format!("warrener --namespace={namespace}"),
    };
    let command = |verb: &str| Some(format!("{program} {verb} {}", naming.arguments(url)));
    let lane = answer.lane.as_deref().filter(|_| state == State::Held);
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

fn held_for(reason: &str) -> &str {
    match reason {
        "delay" => "its time has not come",
        "backoff" => "it is backing off after a setback",
        "paused" => "its lane is paused",
        "limit" => "it waits for its turn under its lane's limit",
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
        State::Queued => "it waits in its queue for a worker",
        State::Held => "the coordinator keeps it back for now",
        State::Running => "a worker has it",
        State::Done => "it is refused as a duplicate while it is fresh",
        State::Dead => "it was given up on, and is refused as a duplicate",
    }
}
