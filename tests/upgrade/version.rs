//! One version's command and packages, and its workers in each language.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::support::{Process, Scratch, Warren, released_binary};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

pub struct Version {
    binary: PathBuf,
    source: PathBuf,
    scratch: Scratch,
}

pub struct Worker {
    pub kind: &'static str,
    pub process: Process,
    /// Where it notes its runs, if that is not its standard output.
    notes: Option<PathBuf>,
}

impl Version {
    pub fn current() -> Version {
        let (binary, source) = (env!("CARGO_BIN_EXE_warrener").into(), ROOT.into());
        Version { binary, source, scratch: Scratch::create().unwrap() }
    }

    pub fn released(commit: &str) -> Version {
        let binary = PathBuf::from(released_binary(commit));
        let source = binary.with_file_name("source");
        Version { binary, source, scratch: Scratch::create().unwrap() }
    }

    pub fn spawn(&self, warren: &Warren, arguments: &[&str]) -> Process {
        warren.launch(warren.program(&self.binary).args(arguments))
    }

    /// One for each language that it has a package for.
    pub fn kinds(&self) -> Vec<&'static str> {
        let has_package = |kind: &&str| *kind == "rust" || self.package(kind).exists();
        ["rust", "python", "node"].into_iter().filter(has_package).collect()
    }

    pub fn install_packages(&self) {
        let run = |command: &mut Command| assert!(command.status().unwrap().success());
        run(Command::new("python3").args(["-m", "venv"]).arg(&self.scratch.path));
        run(Command::new(self.python())
            .args(["-m", "pip", "install", "-q"])
            .arg(self.package("python")));
        if self.kinds().contains(&"node") {
            run(Command::new("npm").args(["ci", "--silent"]).current_dir(self.package("node")));
        }
    }

    /// A worker of each kind. Those in Python and Node also submit `jobs` jobs each.
    pub fn work(&self, warren: &Warren, kinds: &[&'static str], jobs: usize) -> Vec<Worker> {
        let script = |name| Path::new(ROOT).join("tests/upgrade").join(name);
        let launch =
            |command: &mut Command| warren.launch(command.arg(jobs.to_string()).args(kinds));
        let start = |kind| {
            let notes = (kind == "rust").then(|| self.scratch.path.join("ran"));
            let process = match &notes {
                Some(notes) => {
                    let note = format!("echo \"$WARRENER_URL\" >> {}", notes.display());
                    let work =
                        ["work", "--concurrency=4", "--worker", kind, "--", "sh", "-c", &note];
                    self.spawn(warren, &work)
                }
                None if kind == "python" => {
                    launch(warren.program(self.python()).arg(script("worker.py")))
                }
                None => {
                    launch(warren.program("node").arg(script("worker.mjs")).arg(self.package(kind)))
                }
            };
            Worker { kind, process, notes }
        };
        kinds.iter().copied().map(start).collect()
    }

    fn package(&self, language: &str) -> PathBuf {
        self.source.join("clients").join(language)
    }

    fn python(&self) -> PathBuf {
        self.scratch.path.join("bin/python")
    }
}

impl Worker {
    /// The URL of each of its runs.
    pub fn runs(&self) -> Vec<String> {
        let noted = self.notes.as_ref().map(|notes| fs::read_to_string(notes).unwrap_or_default());
        noted.unwrap_or_else(|| self.process.stdout()).lines().map(String::from).collect()
    }
}
