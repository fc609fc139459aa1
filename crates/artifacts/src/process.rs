//! Starting other programs.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// A command with no environment, whose process dies with ours, even by SIGKILL.
///
/// The kernel ties it to the spawning *thread*, so spawn from one that outlives the child.
#[allow(unsafe_code)]
pub fn child_command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().stdin(Stdio::null());
    let parent = getpid();
    // SAFETY: between fork and exec, the closure makes only the system calls prctl and getppid.
    unsafe {
        command.pre_exec(move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died first. In a new PID namespace it has no id at all.
            match getppid() {
                Some(current) if current != parent => Err(rustix::io::Errno::SRCH.into()),
                _ => Ok(()),
            }
        });
    }
    command
}
