//! A shell that outlives this process to remove a cluster.
//!
//! Destructors do not run for statics or after a signal, and a library has no business installing
//! signal handlers. But the system always closes a dead process's pipes, and `std` keeps them from
//! being inherited by other children.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::testing::error::{Context, Result};

pub(super) struct Watchdog(Mutex<Child>);

impl Watchdog {
    /// Watches a data folder, and the processes given to [`Self::set_pids`].
    pub fn for_processes(data_dir: &Path) -> Result<Self> {
        Self::spawn(shell().arg("process").arg(data_dir))
    }

    /// Watches the containers and networks that carry `label`.
    pub fn for_containers(label: &str) -> Result<Self> {
        const SOCKET: &str = "/var/run/docker.sock";
        let mut shell = shell();
        // `testcontainers` prefers this socket to the command line's current context.
        if std::env::var_os("DOCKER_HOST").is_none() && Path::new(SOCKET).exists() {
            shell.env("DOCKER_HOST", format!("unix://{SOCKET}"));
        }
        Self::spawn(shell.env_remove("DOCKER_CONTEXT").args(["docker", label]))
    }

    fn spawn(shell: &mut Command) -> Result<Self> {
        let child = shell.spawn().or_could_not("start `sh` for the clean-up")?;
        Ok(Self(Mutex::new(child)))
    }

    pub fn set_pids(&self, pids: impl Iterator<Item = u32>) {
        let pids: Vec<_> = pids.map(|pid| pid.to_string()).collect();
        self.tell(&pids.join(" "));
    }

    /// Returns when everything is gone.
    pub fn remove_now(&self) {
        self.tell("now");
        let _ = self.child().wait();
    }

    fn tell(&self, line: &str) {
        if let Some(pipe) = &mut self.child().stdin {
            // One write, so that our death cannot leave half a process id in the pipe.
            let _ = pipe.write_all(format!("{line}\n").as_bytes());
        }
    }

    fn child(&self) -> MutexGuard<'_, Child> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.remove_now();
    }
}

fn shell() -> Command {
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", include_str!("watchdog.sh"), "mongo-txn-watchdog"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        // Out of reach of Ctrl-C, and of a test runner that kills our whole group.
        .process_group(0);
    shell
}
