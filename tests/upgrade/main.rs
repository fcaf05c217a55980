//! Runs each release's own programs: `cargo test --test upgrade [-- COMMIT...]`.
//!
//! With `-- --write-fixtures FOLDER`, it has the last release write what `service/release.rs` opens.

mod fixtures;
mod rolling;
#[path = "../support/mod.rs"]
mod support;
mod version;

use version::Version;

/// The releases' commits, oldest first.
const RELEASES: [&str; 2] = ["e34fd05", "f0788ed"];

fn main() {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
    let commits = match arguments[..] {
        ["--write-fixtures", folder] => {
            let [.., last] = RELEASES;
            return fixtures::write(&Version::released(last), folder.as_ref());
        }
        [] => &RELEASES[..],
        _ => &arguments,
    };
    for commit in commits {
        rolling::upgrade(commit);
    }
}
