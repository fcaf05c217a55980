//! Runs one private RabbitMQ cluster for the Python tests and the fault campaign.
//!
//! Each line of standard input is a [`Request`] as JSON, and gets one line of standard output:
//! `{"ok": VALUE}` or `{"error": TEXT}`. The nodes stop when the input ends.

#[expect(dead_code, reason = "the Rust tests and the demo use the rest")]
#[path = "../../src/launcher/mod.rs"]
mod launcher;

use std::{io, time::Instant};

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::{Value, json};

use launcher::{Node, Tear};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// Boots a node, which joins the first. Nodes are numbered from 0.
    Add {
        config: String,
        erlang_flags: String,
        clustered: bool,
    },
    Kill(usize),
    Freeze(usize, bool),
    BeginBoot(usize),
    AwaitBoot(usize),
    MarkStreamsSynced(usize),
    CutPower(usize),
    TearStreams(usize, Tear),
    RemoveTornFiles(usize),
    Log(usize),
    Ctl(usize, Vec<String>),
}

fn main() -> Result<()> {
    let mut nodes = Vec::new();
    for line in io::stdin().lines() {
        match serve(&line?, &mut nodes) {
            Ok(value) => println!("{}", json!({"ok": value})),
            Err(error) => println!("{}", json!({"error": format!("{error:#}")})),
        }
    }
    Ok(())
}

fn serve(request: &str, nodes: &mut Vec<Node>) -> Result<Value> {
    let node = |number: usize| nodes.get(number).context("there is no such node");
    match serde_json::from_str(request)? {
        Request::Add { config, erlang_flags, clustered } => {
            let options = Node::options().events().config(&config).erlang_flags(&erlang_flags);
            let node = match nodes.first() {
                Some(first) => options.join(first).start()?,
                None if clustered => options.clustered().start()?,
                None => options.start()?,
            };
            let added = json!({
                "name": node.name(), "port": node.port(), "url": node.url(),
                "distribution_port": node.distribution_port(),
            });
            nodes.push(node);
            return Ok(added);
        }
        Request::Kill(number) => node(number)?.kill(),
        Request::Freeze(number, is_frozen) => node(number)?.freeze(is_frozen),
        Request::BeginBoot(number) => node(number)?.begin_boot().map(drop)?,
        Request::AwaitBoot(number) => node(number)?.await_boot(Instant::now())?,
        Request::MarkStreamsSynced(number) => node(number)?.mark_streams_synced()?,
        Request::CutPower(number) => node(number)?.cut_power()?,
        Request::TearStreams(number, tear) => node(number)?.tear_streams(tear)?,
        Request::RemoveTornFiles(number) => node(number)?.remove_torn_files()?,
        Request::Log(number) => return Ok(node(number)?.log().into()),
        Request::Ctl(number, arguments) => {
            let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
            return Ok(node(number)?.ctl(&arguments)?.into());
        }
    }
    Ok(Value::Null)
}
