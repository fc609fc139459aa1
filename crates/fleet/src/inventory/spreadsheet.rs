//! An inventory in CSV, as any spreadsheet saves it.

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::InventoryEntry;

/// A title and notes may come before the headings.
const ROWS_SEARCHED: usize = 20;
/// The most that a spreadsheet has.
const MAX_COLUMNS: usize = 16_384;

#[derive(Debug, PartialEq)]
enum Column {
    Name,
    Release,
    Ha,
    RequireApproval,
    Address,
    Gateway,
    Dns,
    Label(String),
    Variable(String),
}

impl Column {
    fn from_heading(heading: &str) -> Option<Self> {
        if let Some((kind, key)) = heading.split_once('.').filter(|(_, key)| !key.is_empty()) {
            // A capital in the prefix shows that a spreadsheet changed the case.
            let key = if kind == kind.to_lowercase() { key.into() } else { key.to_lowercase() };
            return match kind.to_lowercase().as_str() {
                "label" | "labels" => Some(Self::Label(key)),
                "var" | "variable" | "variables" => Some(Self::Variable(key)),
                _ => None,
            };
        }
        Some(match heading.to_lowercase().replace([' ', '-', '_'], "").as_str() {
            "name" | "site" => Self::Name,
            "release" => Self::Release,
            "ha" | "highavailability" => Self::Ha,
            "requireapproval" => Self::RequireApproval,
            "address" => Self::Address,
            "gateway" => Self::Gateway,
            "dns" => Self::Dns,
            _ => return None,
        })
    }

    fn fill(&self, entry: &mut InventoryEntry, cell: &str) -> Result<()> {
        let flag = || match cell.to_lowercase().as_str() {
            "true" | "yes" | "1" => Ok(Some(true)),
            "false" | "no" | "0" => Ok(Some(false)),
            _ => bail!("write true or false"),
        };
        let value = || (!cell.is_empty()).then(|| cell.to_owned());
        match self {
            Self::Label(key) => drop(entry.labels.insert(key.clone(), value())),
            Self::Variable(key) => drop(entry.variables.insert(key.clone(), value())),
            _ if cell.is_empty() => {}
            Self::Name => entry.name = cell.into(),
            Self::Release => entry.release = Some(cell.into()),
            Self::Ha => entry.ha = flag()?,
            Self::RequireApproval => entry.require_approval = flag()?,
            Self::Address => {
                entry.address = Some(cell.parse().ok().context("write it like 10.0.0.2/24")?)
            }
            Self::Gateway => entry.gateway = Some(cell.parse()?),
            Self::Dns => {
                let all = cell.split([' ', ',', ';']).filter(|address| !address.is_empty());
                entry.dns = all.map(str::parse).collect::<Result<_, _>>()?;
            }
        }
        Ok(())
    }
}

/// The rows that are not empty.
fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let mut reader = ReaderBuilder::new();
    reader.has_headers(false).flexible(true).trim(Trim::All).delimiter(delimiter);
    let records = reader.from_reader(text.as_bytes()).into_records();
    records.flatten().filter(|row| !row.as_slice().is_empty())
}

fn columns(headings: &StringRecord) -> Result<Vec<Option<Column>>> {
    ensure!(
        headings.len() <= MAX_COLUMNS,
        "it has more than 16,384 columns; is each site on a line of its own?"
    );
    let mut columns = Vec::new();
    for heading in headings {
        let column = Column::from_heading(heading);
        ensure!(
            column.is_some() || heading.is_empty(),
            "there is no column {heading:?}; call it label.{0} or var.{0}, or remove it",
            heading.to_lowercase()
        );
        let is_repeated = column.is_some() && columns.contains(&column);
        ensure!(!is_repeated, "the column {heading} is there twice; remove one");
        columns.push(column);
    }
    Ok(columns)
}

pub(super) fn parse(text: &str) -> Result<Vec<(String, InventoryEntry)>> {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let candidates = b",;\t|".iter().flat_map(|delimiter| {
        rows(&text, *delimiter).take(ROWS_SEARCHED).enumerate().filter_map(|(at, row)| {
            let known: Vec<_> = row.iter().filter_map(Column::from_heading).collect();
            known.contains(&Column::Name).then_some((known.len(), *delimiter, at))
        })
    });
    let best = candidates.min_by_key(|(known, ..)| std::cmp::Reverse(*known));
    let (_, delimiter, at) = best.context(
        "no row has a column called name; start with headings such as name,label.region,var.vlan",
    )?;
    let mut rows = rows(&text, delimiter).skip(at);
    let headings = rows.next().unwrap_or_default();
    let columns = columns(&headings)?;
    let needed = columns.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
    let has_odd_quote = text.matches('"').count() % 2 == 1;
    let entry = |row: &StringRecord| {
        let has_open_quote = has_odd_quote && row.iter().any(|cell| cell.contains('\n'));
        ensure!(!has_open_quote, "a quote is never closed");
        let cells = row.len();
        ensure!(cells >= needed, "it has {cells} of {needed} cells; was the file cut short?");
        let mut entry = InventoryEntry::default();
        for (at, cell) in row.iter().enumerate() {
            match columns.get(at).and_then(Option::as_ref) {
                Some(column) => {
                    column.fill(&mut entry, cell).with_context(|| headings[at].to_owned())?
                }
                None => ensure!(cell.is_empty(), "cell {} is under no heading", at + 1),
            }
        }
        Ok(entry)
    };
    let located = |row: StringRecord| {
        // The reader's position is that of any empty lines before the row.
        let (line, byte) =
            row.position().map_or((0, 0), |at| (at.line() as usize, at.byte() as usize));
        let empty = text.bytes().skip(byte).take_while(|byte| *byte == b'\n').count();
        let location = format!("line {}", line + empty);
        Ok((location.clone(), entry(&row).context(location)?))
    };
    rows.map(located).collect()
}
