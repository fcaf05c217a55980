//! A benchmark's figures, each beside its target.

use std::process::ExitCode;

#[derive(Default)]
pub struct Targets {
    missed: usize,
}

impl Targets {
    pub fn check(&mut self, is_met: bool, figure: String, target: &str) {
        println!("{:<7}{figure} (target: {target})", if is_met { "met" } else { "MISSED" });
        self.missed += usize::from(!is_met);
    }

    pub fn exit_code(self) -> ExitCode {
        if self.missed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
