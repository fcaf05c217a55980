//! `warrener repair`.

use std::{
    io::{Write, stdout},
    process::ExitCode,
};

use anyhow::Result;
use clap::builder::BoolishValueParser;

use super::serve::Sizes;
use crate::{
    cli::Global,
    coordinator::{self, Losses},
};

/// Repair a damaged journal, keeping all that is readable
///
/// Stop every coordinator first, and give the same --max-stored and --journal-size as they have. It
/// writes the readable state again after the damage. It replaces the stream only if RabbitMQ cannot
/// read that to its end. A sound journal is left as it is.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  warrener repair
  warrener repair --namespace crawl --max-stored 4GiB")]
pub(crate) struct Args {
    #[command(flatten)]
    sizes: Sizes,

    /// Replace a stream that RabbitMQ cannot read even if some of its state is then lost
    #[arg(long, env = "WARRENER_ACCEPT_LOSS", value_parser = BoolishValueParser::new())]
    accept_loss: bool,
}

impl Args {
    pub async fn run(self, global: &Global) -> Result<ExitCode> {
        let repair = coordinator::repair(&self.sizes.config(global)?, self.accept_loss).await?;
        let works = repair.works;
        let report = match &repair.dropped {
            _ if global.json => serde_json::to_string(&repair)?,
            None => format!("The journal is sound, and was left as it is. Works in it: {works}."),
            Some(losses) => {
                let how = if repair.replaced { ", in a new stream" } else { "" };
                format!("The journal is repaired{how}. Works kept: {works}.{}", tell(losses))
            }
        };
        writeln!(stdout(), "{report}")?;
        Ok(ExitCode::SUCCESS)
    }
}

fn tell(Losses { unreadable, offsets, trimmed_before, latest_changes }: &Losses) -> String {
    let mut lines = String::new();
    if *unreadable > 0 {
        let more = if *unreadable > offsets.len() as u64 { " and more" } else { "" };
        lines += &format!(
            "\nUnreadable messages dropped: {unreadable}, at offsets {offsets:?}{more}. What they \
             changed is as it was before them, so some work may be done again."
        );
    }
    if let Some(first) = trimmed_before {
        lines += &format!(
            "\nWhatever was last written before offset {first} had been trimmed, and is lost. \
             Submit any held jobs again, and check limits, flows and schedules."
        );
    }
    if *latest_changes {
        lines += "\nThe latest changes were in neither the stream nor the synced tail, and are lost. \
                  Import a backup, or submit recent jobs again.";
    }
    lines
}
