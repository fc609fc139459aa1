//! `farside health`.

use std::path::PathBuf;

use anyhow::Result;
use farside_cluster::health::{Status, kstatus};
use jiff::Timestamp;
use serde::Serialize;

use crate::input::read_objects;
use crate::output::{OutputArgs, cells, table};

#[derive(clap::Args)]
pub struct Args {
    /// A file, a folder or -; may repeat
    #[arg(short, long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// The time to evaluate at, such as 2026-01-31T12:00:00Z [default: now]
    #[arg(long, value_name = "TIME")]
    now: Option<Timestamp>,
    #[command(flatten)]
    output: OutputArgs,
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
    let objects = read_objects(&args.files)?;
    let now = args.now.unwrap_or_else(Timestamp::now);
    let rows = Vec::from_iter(objects.iter().map(|(object, _)| {
        let health = kstatus(object, now);
        Row {
            api_version: &object.api_version,
            kind: &object.kind,
            namespace: object.namespace(),
            name: object.name(),
            status: health.status,
            message: health.message,
        }
    }));
    let row = |row: &Row| cells([&row.kind, &row.namespace, &row.name, &row.status, &row.message]);
    let header = ["KIND", "NAMESPACE", "NAME", "STATUS", "MESSAGE"];
    args.output.print(&rows, || table(header, rows.iter().map(row)))
}
