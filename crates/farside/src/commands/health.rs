//! `farside health`.

use std::path::PathBuf;

use anyhow::Result;
use farside_cluster::health::{Status, kstatus};
use jiff::Timestamp;
use serde::Serialize;

use super::files::read_objects;
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder or -; may repeat
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The time to judge at, such as 2026-01-31T12:00:00Z [default: now]
    #[arg(long, value_name = "TIME")]
    now: Option<Timestamp>,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row<'a> {
    api_version: &'a str,
    kind: &'a str,
    namespace: &'a str,
    name: &'a str,
    status: Status,
    message: String,
}

pub fn run(args: &Args) -> Result<()> {
    let (objects, now) = (read_objects(&args.files)?, args.now.unwrap_or_else(Timestamp::now));
    let rows: Vec<_> = (objects.iter().map(|(object, _)| (object, kstatus(object, now))))
        .map(|(object, health)| Row {
            api_version: &object.api_version,
            kind: &object.kind,
            namespace: object.namespace(),
            name: object.name(),
            status: health.status,
            message: health.message,
        })
        .collect();
    let cells = |row: &Row| {
        [row.kind, row.namespace, row.name, &row.status.to_string(), &row.message].map(String::from)
    };
    args.output.print(&rows, || {
        table(["KIND", "NAMESPACE", "NAME", "STATUS", "MESSAGE"], rows.iter().map(cells))
    })
}
