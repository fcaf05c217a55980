//! The `warrener` command.

fn main() -> std::process::ExitCode {
    warrener::command_line()
}
