//! The commands that are clients of a coordinator.

#[derive(clap::Subcommand)]
pub(super) enum Command {}

impl Command {
    pub async fn run(self, _: &super::Global) -> anyhow::Result<std::process::ExitCode> {
        match self {}
    }
}
