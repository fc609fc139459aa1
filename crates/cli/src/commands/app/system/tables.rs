//! Tables as StarlingX prints them, which scripts cut up at their bars.

use std::collections::BTreeMap;

use anyhow::Result;
use comfy_table::{Table, presets};

use crate::output::printable;

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Layout {
    Table,
    Yaml,
    Value,
}

pub(super) fn grid(header: &[&str], rows: &[Vec<String>]) -> String {
    let mut table = Table::new();
    table.load_style(presets::ASCII_FULL_CONDENSED).set_header(header);
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| printable(cell.trim_end()))));
    let text = table.to_string();
    // The rule under the header is the same as the one above it.
    let mut lines: Vec<_> = text.lines().collect();
    if let [top, _, rule, ..] = &mut lines[..] {
        *rule = top;
    }
    lines.join("\n")
}

pub(super) fn record(properties: &[(&str, String)], layout: Layout) -> Result<String> {
    Ok(match layout {
        Layout::Table => {
            let rows = properties.iter().map(|(key, value)| vec![key.to_string(), value.clone()]);
            grid(&["Property", "Value"], &Vec::from_iter(rows))
        }
        Layout::Yaml => farside_manifest::to_yaml(&BTreeMap::from_iter(properties.to_vec()))?,
        Layout::Value => properties.iter().map(|(_, value)| printable(value) + "\n").collect(),
    })
}
