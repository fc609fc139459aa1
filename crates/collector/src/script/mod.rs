//! Users' jq, Starlark and templates. None of their libraries can be stopped or given a limit of
//! memory, so each output and input runs its scripts in a child process.

mod child;
mod jq;
mod starlark;
mod template;
mod wire;

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;

use farside_api::{Error, Result, permanent, transient};

pub use self::child::run_scripts;
use self::child::{Interpreter, MAX_MEMORY_BYTES};
pub(crate) use self::wire::{Data, Language};
use self::wire::{Request, Response};

/// For one message.
const TIMEOUT: Duration = Duration::from_secs(5);
const MAX_SOURCE_BYTES: usize = 1 << 20;

thread_local! {
    /// Each output and input has a thread of its own, and so a process of its own.
    static PROCESS: RefCell<Option<ScriptProcess>> = const { RefCell::new(None) };
    /// A unit test's binary is not `farside`, and cannot be the child.
    /// It is not dropped, as starlark's own thread-local values may have gone before it.
    static IN_PROCESS: RefCell<ManuallyDrop<Interpreter>> = RefCell::default();
}

struct ScriptProcess {
    child: Child,
    socket: UnixStream,
}

impl ScriptProcess {
    fn spawn() -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let mut command = farside_artifacts::child_command("/proc/self/exe");
        command.envs(std::env::var_os("TZ").map(|zone| ("TZ", zone)));
        let child = command.arg("run-scripts").stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { child, socket })
    }
}

impl Drop for ScriptProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// After an error the process is gone, and the next request starts another.
fn send(request: &Request) -> Result<Response> {
    if cfg!(test) {
        return Ok(IN_PROCESS.with_borrow_mut(|interpreter| interpreter.handle(request.clone())));
    }
    let mut process = match PROCESS.take() {
        Some(running) => running,
        None => ScriptProcess::spawn()
            .map_err(|error| transient!("cannot start a process for scripts: {error}"))?,
    };
    let sent = wire::write(&mut process.socket, request);
    let response =
        sent.and_then(|()| wire::read(&mut process.socket)).map_err(|error| {
            match error.kind() {
                ErrorKind::WouldBlock => transient!("a script ran for more than {TIMEOUT:?}"),
                _ => transient!(
                    "a script used more than {} MiB, or recursed too deeply",
                    MAX_MEMORY_BYTES >> 20
                ),
            }
        })?;
    PROCESS.set(Some(process));
    Ok(response)
}

/// A script that compiles. It is used on the thread that made it.
pub(crate) struct Script {
    id: u64,
    language: Language,
    source: String,
    /// It is a condition that reads only an event's name and tags.
    pub depends_only_on_series: bool,
}

impl Script {
    pub fn new(language: Language, source: String) -> Result<Self> {
        static NEXT_ID: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        if source.len() > MAX_SOURCE_BYTES {
            return Err(permanent!("it is longer than 1 MiB; shorten it"));
        }
        let id = NEXT_ID.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        let script = Self { id, language, source, depends_only_on_series: false };
        let depends_only_on_series = script.compile().map_err(Error::permanent)?;
        Ok(Self { depends_only_on_series, ..script })
    }

    fn compile(&self) -> Result<bool> {
        let source = Some(self.source.clone());
        let request = Request { id: self.id, language: self.language as i32, source, data: None };
        let response = send(&request)?;
        let flag = response.depends_only_on_series;
        response.into_data().map(|_| flag)
    }

    /// The script's own failure is permanent. Passing a limit is transient.
    pub fn run(&self, data: &Data) -> Result<Data> {
        let request = Request { id: self.id, data: Some(data.into()), ..Request::default() };
        let mut response = send(&request)?;
        if response.is_unknown {
            self.compile()?;
            response = send(&request)?;
        }
        response.into_data()
    }

    /// For a template, with JSON as its input.
    pub fn render(&self, json: Vec<u8>) -> Result<Vec<u8>> {
        self.run(&Data { text: json, ..Data::default() }).map(|data| data.text)
    }
}
