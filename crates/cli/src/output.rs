//! Printing: tables for people, JSON or YAML for programs.

use std::fmt::Display;
use std::io::{ErrorKind, IsTerminal, Write};

use anyhow::Result;
use farside_api::Cause;
use serde::Serialize;
use serde_json::{Value, json};
use tracing_subscriber::EnvFilter;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct OutputArgs {
    /// Print only data, in this format
    #[arg(short = 'o', long = "output", value_name = "FORMAT")]
    pub format: Option<Format>,
}

impl OutputArgs {
    pub fn print(&self, data: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print(&match self.format {
            Some(Format::Json) => serde_json::to_string_pretty(data)?,
            Some(Format::Yaml) => farside_manifest::to_yaml(data)?,
            None => printable(&text()),
        })
    }
}

/// Prints YAML documents, or with `-o json` a List, as `kubectl apply` takes them.
pub fn print_manifests(manifests: &[Value], format: Option<Format>) -> Result<()> {
    print(&match format {
        Some(Format::Json) => {
            format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": manifests}))
        }
        Some(Format::Yaml) | None => yaml_documents(manifests)?,
    })
}

pub fn yaml_documents(manifests: &[Value]) -> Result<String> {
    let documents = manifests.iter().map(farside_manifest::to_yaml);
    Ok(documents.collect::<Result<Vec<_>, _>>()?.join("---\n"))
}

/// An optional part of a line.
pub fn prefixed(prefix: &str, part: &Option<impl Display>) -> String {
    part.as_ref().map(|part| format!("{prefix}{part}")).unwrap_or_default()
}

/// A path or a word as a shell must be given it.
pub fn shell_quote(word: impl AsRef<std::ffi::OsStr>) -> String {
    let text = word.as_ref().to_string_lossy();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

pub fn warn(warning: impl AsRef<str>) {
    eprintln!("warning: {}", printable(warning.as_ref()));
}

/// Prints whole lines. A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", text.strip_suffix('\n').unwrap_or(text)) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints text that may have come from a cluster.
pub fn print_sanitized(text: &str) -> Result<()> {
    print(&printable(text))
}

/// Text from a cluster must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

/// One row of a table.
pub fn cells<const N: usize>(values: [&dyn Display; N]) -> [String; N] {
    values.map(ToString::to_string)
}

/// A cell that may have no value.
pub fn or_empty(value: &Option<impl Display>) -> String {
    prefixed("", value)
}

/// Columns as kubectl prints them.
pub fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    wide_table(header.map(String::from).into(), rows.into_iter().map(Vec::from))
}

/// The same, with as many columns as it turns out to need.
pub fn wide_table(header: Vec<String>, rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let cell = |text: String| {
        if text.is_empty() { "-".into() } else { text.replace(char::is_control, " ") }
    };
    let mut table = comfy_table::Table::new();
    table.load_style(comfy_table::presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.into_iter().map(cell)));
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt()
}

/// Cuts each line to the width of the terminal, if the output goes to one.
pub fn fit_terminal(text: &str) -> String {
    let Some((_, width)) = console::Term::stdout().size_checked() else { return text.into() };
    let lines = text.lines().map(|line| console::truncate_str(line, width.into(), "…"));
    Vec::from_iter(lines).join("\n")
}

/// The root cause on a line of its own, and below it where it is and what to do.
pub fn cause_block(cause: &Cause, sites: Option<String>) -> String {
    let object = Some(cause.object.clone()).filter(|object| !object.is_empty());
    let fields = [
        ("Object", object),
        ("Affects", cause.chain.last().cloned()),
        ("Sites", sites),
        ("Next", cause.advice.clone()),
    ];
    let lines = fields
        .into_iter()
        .filter_map(|(name, value)| Some(format!("\n  {:8} {}", format!("{name}:"), value?)));
    cause.message.clone() + &lines.collect::<String>()
}

/// For the long-running roles. `FARSIDE_LOG` sets the level, and `FARSIDE_LOG_FORMAT=json` the form.
pub fn init_logging() {
    init_logging_at(tracing::Level::INFO)
}

/// `FARSIDE_LOG` overrides `default`.
pub fn init_logging_at(default: tracing::Level) {
    // Libraries log whole requests and objects, Secrets too, so only our own crates may log.
    let level = std::env::var("FARSIDE_LOG").ok().and_then(|level| level.parse().ok());
    let filter = EnvFilter::new(format!("farside={}", level.unwrap_or(default)));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let log = log.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr);
    match std::env::var("FARSIDE_LOG_FORMAT").as_deref() {
        Ok("json") => log.json().flatten_event(true).init(),
        _ => log.init(),
    }
}
