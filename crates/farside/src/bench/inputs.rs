//! What an input costs at ten times its usual size.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use farside_apps::package::{Files, Hints, Package};
use farside_manifest::{SetMode, parse_documents, set_values};
use serde_json::json;

use super::{Measurement, median};

const GROWTH: usize = 10;
/// A larger input misses the processor's caches more, and is sorted.
const ABOUT: f64 = 15.0;
const ROUNDS: usize = 7;

/// `make` gives an input of so many parts, which is not timed.
fn growth<T>(
    name: &'static str,
    usual: usize,
    make: impl Fn(usize) -> Result<T>,
    read: impl Fn(&T) -> Result<()>,
) -> Result<Measurement> {
    let (inputs, mut times) = ([make(usual)?, make(usual * GROWTH)?], [Vec::new(), Vec::new()]);
    for at in (0..2).cycle().take(2 * ROUNDS) {
        let started = Instant::now();
        read(&inputs[at])?;
        times[at].push(started.elapsed());
    }
    let [small, large] = times.map(median);
    Ok(Measurement::at_most(name, large.div_duration_f64(small), "times", ABOUT))
}

fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

pub(super) fn run() -> Result<Vec<Measurement>> {
    let folder = tempfile::tempdir()?;
    let inventory = |sites: usize| {
        let (file, rows) = (
            folder.path().join(format!("{sites}.csv")),
            lines(sites, |at| format!("site-{at},north,{at}\n")),
        );
        std::fs::write(&file, format!("name,label.region,var.vlan\n{rows}"))?;
        Ok(file)
    };
    let package =
        |charts| Ok(super::apps::package("large", charts, 1, &json!({"a": "b"}))?.pack()?);
    let documents = |count| {
        Ok(lines(count, |at| {
            format!("---\nkind: ConfigMap\nmetadata:\n  name: map-{at}\ndata:\n  a: b\n")
        }))
    };
    let assignments = |count| Ok(lines(count, |at| format!("part{at}.items[0].name=value,")));
    Ok(vec![
        growth("inputs-package", 30, package, |archive| {
            Package::whole(&Files::unpack(archive)?, &Hints::default()).map(drop)
        })?,
        growth("inputs-inventory", 1000, inventory, |file| {
            crate::commands::site::inventory::read(Path::new(file)).map(drop)
        })?,
        growth("inputs-yaml", 500, documents, |text| {
            Ok(parse_documents(text.as_bytes()).map(drop)?)
        })?,
        growth("inputs-set", 100, assignments, |text| {
            Ok(set_values(&mut json!({}), text, SetMode::Typed)?)
        })?,
    ])
}
