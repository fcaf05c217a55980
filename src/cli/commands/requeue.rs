//! `warrener requeue`.

use anyhow::{Result, bail};

use crate::{
    admin::{text::counted, transfer::requeue::requeue},
    cli::{Global, Output},
};

pub(super) async fn run(global: &Global) -> Result<()> {
    let coordinator = global.connect("requeue").await?;
    let tally = requeue(&coordinator, &global.broker()?, &global.namespace).await?;
    let mut words = format!("Put back {}.", counted(tally.requeued, "job"));
    if tally.not_needed > 0 {
        words += &format!(" Dropped {} that had ended or were running.", tally.not_needed);
    }
    if tally.left > 0 {
        let (left, queue) = (counted(tally.left, "other message"), global.namespace.rejected());
        words += &format!(" Left {left} in {queue}.");
    }
    Output::new(global).say(&tally, words)?;
    match tally.refusal {
        Some(cause) => bail!("a job was refused: {cause}"),
        None => Ok(()),
    }
}
