//! A release's own `warrener`, which is built on first use.

use std::process::Command;

pub fn released_binary(commit: &str) -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/release-binary");
    let found = Command::new(script).arg(commit).output().unwrap();
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    String::from_utf8(found.stdout).unwrap().trim().into()
}
