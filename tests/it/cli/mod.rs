//! The examples, run as child processes.

mod judgement;
mod policies;
mod runs;
mod teller;
mod usage;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, SystemTime},
};

use mongodb::bson::oid::ObjectId;
use serde_json::Value;
use tokio::{process::Command, time::timeout};

/// Only a hang takes this long.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// The path of an example's binary, which plain `cargo test` builds beside the tests.
///
/// # Panics
///
/// If it is missing or older than its sources or the library's, as after `cargo test --test it`.
pub fn example(name: &str) -> PathBuf {
    let tests = env::current_exe().unwrap();
    let profile = tests.ancestors().nth(2).unwrap();
    let binary = profile.join("examples").join(name);
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let own = root.join("examples").join(name);
    let sources = [root.join("src"), own.with_extension("rs"), own];
    let edited = sources.iter().filter_map(|path| last_edit(path)).max();
    let built = fs::metadata(&binary).and_then(|file| file.modified()).ok();
    assert!(
        built.is_some() && built >= edited,
        "{} is missing or out of date: run `cargo test` with no `--test` and any name filter after \
         `--`, or first run `cargo build --examples` with the same profile and features",
        binary.display()
    );
    binary
}

/// When Rust code at `path` last changed. Unit tests are left out, since no example is built on them.
fn last_edit(path: &Path) -> Option<SystemTime> {
    if path.file_stem()? == "tests" {
        return None;
    }
    match fs::read_dir(path) {
        Ok(entries) => entries.filter_map(|e| last_edit(&e.ok()?.path())).max(),
        Err(_) if path.extension()? == "rs" => fs::metadata(path).ok()?.modified().ok(),
        Err(_) => None,
    }
}

/// `bank` with these arguments, away from the checkout and from the developer's own `BANK_URI`.
pub fn bank(args: &[&str]) -> Command {
    let mut command = Command::new(example("bank"));
    command.args(args).env_remove("BANK_URI");
    command.current_dir(env::temp_dir()).kill_on_drop(true);
    command.stdin(Stdio::null());
    command
}

/// `uri` with a database that no other test uses, and that database's name.
pub fn with_own_database(uri: &str) -> (String, String) {
    let name = format!("cli_{}", ObjectId::new());
    (uri.replacen("/?", &format!("/{name}?"), 1), name)
}

/// A finished process.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub async fn from(command: &mut Command) -> Self {
        let output = timeout(PATIENCE, command.output()).await;
        let output = output.expect("the command hung").unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}\n{}", self.stdout, self.stderr);
        self
    }

    /// Asserts the exit code, and that standard error is one line with `words` in it.
    #[track_caller]
    pub fn complains(self, code: i32, words: &str) -> Self {
        assert_eq!(self.stderr.lines().count(), 1, "{self:?}");
        assert!(self.stderr.contains(words), "no {words:?} in {self:?}");
        self.exits(code)
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}
