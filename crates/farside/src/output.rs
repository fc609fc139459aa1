//! Printing: tables for people, JSON or YAML for programs.

use std::io::{ErrorKind, IsTerminal, Write};

use anyhow::Result;
use serde::Serialize;
use tracing_subscriber::EnvFilter;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Json,
    Yaml,
}

#[derive(clap::Args)]
pub struct Output {
    /// Print only data, in this format
    #[arg(short = 'o', long = "output", value_name = "FORMAT")]
    pub format: Option<Format>,
}

impl Output {
    pub fn print(&self, data: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        print(&match self.format {
            Some(Format::Json) => serde_json::to_string_pretty(data)?,
            Some(Format::Yaml) => farside_manifest::to_yaml(data)?,
            None => printable(&text()),
        })
    }
}

/// Prints whole lines. A reader that has had enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{}", text.strip_suffix('\n').unwrap_or(text)) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Text from a cluster must not drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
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

/// For the long-running roles. `FARSIDE_LOG` sets the level, and `FARSIDE_LOG_FORMAT=json` the form.
pub fn start_log() {
    // Libraries log whole requests and objects, Secrets too, so only our own crates are heard.
    let level = std::env::var("FARSIDE_LOG").ok().and_then(|level| level.parse().ok());
    let filter = EnvFilter::new(format!("farside={}", level.unwrap_or(tracing::Level::INFO)));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    let log = log.with_ansi(std::io::stderr().is_terminal()).with_writer(std::io::stderr);
    match std::env::var("FARSIDE_LOG_FORMAT").as_deref() {
        Ok("json") => log.json().flatten_event(true).init(),
        _ => log.init(),
    }
}
