//! Not built yet.

#[derive(clap::Args)]
pub(super) struct Args {}

impl Args {
    pub async fn run(self, _: &super::Global) -> anyhow::Result<std::process::ExitCode> {
        anyhow::bail!("not built yet")
    }
}
