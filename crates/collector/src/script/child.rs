//! The process that runs scripts. Its standard input is a socket to the collector.

use std::collections::HashMap;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use farside_api::Result;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::wire::{self, Data, Language, Request, Response};
use super::{jq, starlark, template};

pub(super) const MAX_MEMORY_BYTES: u64 = 256 << 20;
/// jq's parser and evaluator recurse.
const STACK_BYTES: u64 = 64 << 20;

pub(super) type Compiled = Box<dyn FnMut(Data) -> Result<Data>>;

#[derive(Default)]
pub(super) struct Interpreter(HashMap<u64, Compiled>);

impl Interpreter {
    pub fn handle(&mut self, request: Request) -> Response {
        let mut response = Response::default();
        let language = request.language();
        let outcome = match (request.source, self.0.get_mut(&request.id)) {
            (Some(source), _) => {
                let compiled = match language {
                    Language::JqCondition => jq::condition(&source).map(|(compiled, flag)| {
                        response.depends_only_on_series = flag;
                        compiled
                    }),
                    Language::JqExpression => jq::expression(&source),
                    Language::Starlark => starlark::compile(source),
                    Language::Template => template::compile(source),
                };
                compiled.map(|compiled| drop(self.0.insert(request.id, compiled)))
            }
            (None, Some(script)) => script(request.data.unwrap_or_default().into())
                .map(|data| response.data = Some((&data).into())),
            (None, None) => return Response { is_unknown: true, ..response },
        };
        let shorten = |text: &str| text[..text.floor_char_boundary(500)].to_owned();
        Response { error: outcome.err().map(|error| shorten(error.message())), ..response }
    }
}

/// Until the collector hangs up.
pub fn run_scripts() -> io::Result<()> {
    for (resource, bytes) in [(Resource::Data, MAX_MEMORY_BYTES + STACK_BYTES), (Resource::Core, 0)]
    {
        setrlimit(resource, Rlimit { current: Some(bytes), maximum: Some(bytes) })?;
    }
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let serve = move || {
        let mut interpreter = Interpreter::default();
        while let Ok(request) = wire::read(&mut socket) {
            wire::write(&mut socket, &interpreter.handle(request))?;
        }
        Ok(())
    };
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES as usize).spawn(serve)?;
    thread.join().unwrap_or(Err(io::ErrorKind::Interrupted.into()))
}
