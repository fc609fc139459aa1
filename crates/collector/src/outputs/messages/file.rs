//! The output `file`.

use std::io::{self, Write};

use farside_api::{Result, permanent, transient};

use super::{Backlog, FlushPolicy, Format, Opened, Transport, sink};
use crate::config::ConfigKeys;

pub(in crate::outputs) struct File {
    /// With no name, it is the standard output or error.
    name: String,
    open: Option<Box<dyn Write>>,
    separator: String,
}

pub(in crate::outputs) fn open(keys: &mut ConfigKeys) -> Opened<File> {
    keys.refuse(&["rotation", "calculate-latency"])?;
    let name = keys.text("filename", "")?;
    let mut format = Format::read(keys, "json")?.with_template(keys)?;
    let open: Option<Box<dyn Write>> = match (keys.text("file-type", "")?.as_str(), name.is_empty())
    {
        ("stderr", _) => Some(Box::new(io::stderr())),
        ("stdout", _) | ("", true) => Some(Box::new(io::stdout())),
        (_, false) => None,
        _ => return Err(permanent!("give a filename, or a file-type of stdout or stderr")),
    };
    let indent = keys.text("indent", "  ")?;
    format.indent = (keys.take("multiline")? || open.is_some()).then_some(indent);
    let separator = keys.text("separator", "\n")?;
    sink(File { name, open, separator }, format, FlushPolicy::default())
}

impl Transport for File {
    async fn write(&mut self, backlog: &mut Backlog) -> Result<()> {
        let failed = |error| transient!("cannot write to {}: {error}", self.name);
        let file = match &mut self.open {
            Some(file) => file,
            none => {
                let file = std::fs::File::options().create(true).append(true).open(&self.name);
                none.insert(Box::new(file.map_err(failed)?))
            }
        };
        let written = file.write_all(&backlog.joined(&self.separator));
        written.and_then(|()| file.flush()).map_err(failed)?;
        backlog.frames.clear();
        Ok(())
    }
}
