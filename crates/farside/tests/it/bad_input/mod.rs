//! Input past a limit is refused by name, by a process that has little memory to spend on it.

mod files;
mod floods;
mod gnmi;
mod hub;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

/// The largest input that is taken is 256 MiB, and a growing buffer may be twice its content.
const CAP_KIB: u64 = 700 << 10;

/// `ulimit -d` for a process that runs already, until this is dropped.
pub struct Cap(Pid, Rlimit);

impl Cap {
    pub fn on(process: Pid) -> Self {
        let limit = rustix::process::getrlimit(Resource::Data);
        let capped = Rlimit { current: Some(CAP_KIB << 10), ..limit };
        Self(process, prlimit(Some(process), Resource::Data, capped).unwrap())
    }
}

impl Drop for Cap {
    fn drop(&mut self) {
        let _ = prlimit(Some(self.0), Resource::Data, self.1);
    }
}
