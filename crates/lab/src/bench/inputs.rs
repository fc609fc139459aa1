//! What an input costs at ten times its usual size.

use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use farside_apps::package::{Files, Package, PackageDefaults};
use farside_collector::gnmi;
use farside_link::token::Token;
use farside_link::{Side, Tunnel};
use farside_manifest::{SetMode, VersionRange, parse_documents, set_values};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Handle;
use tokio::sync::Notify;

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
    let inputs = [make(usual)?, make(usual * GROWTH)?];
    let mut times = [Vec::new(), Vec::new()];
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

/// For an input that is read too quickly for the clock.
fn repeat<T, E: std::fmt::Display>(read: impl Fn() -> Result<T, E>) -> Result<()> {
    let repeated = (0..1000).try_for_each(|_| black_box(read()).map(drop));
    repeated.map_err(|error| anyhow::anyhow!("{error}"))
}

/// One request as a node sends it down its tunnel, with a frame for each byte of its body.
fn frames(count: usize) -> Result<Vec<u8>> {
    let frame = |opens: bool, data: &[u8]| {
        [&[0, 0, 0, opens.into(), 0, 0, 0, 1][..], &(data.len() as u32).to_be_bytes(), data]
            .concat()
    };
    let head = format!("POST / HTTP/1.1\r\ncontent-length: {count}\r\n\r\n");
    Ok([frame(true, head.as_bytes()), frame(false, b"a").repeat(count)].concat())
}

/// Until the hub's end of a tunnel has read the request.
async fn read_through_tunnel(frames: &[u8]) -> Result<()> {
    let (near, mut far) = tokio::io::duplex(frames.len());
    let read = Arc::new(Notify::new());
    let notified = read.clone();
    let routes = Router::new().fallback(async move |_: Bytes| notified.notify_one());
    let (_tunnel, carried) = Tunnel::new(near, Side::Hub, routes);
    far.write_all(frames).await?;
    tokio::select! {
        why = carried => Err(why),
        () = read.notified() => Ok(()),
    }
}

pub(super) fn run() -> Result<Vec<Measurement>> {
    let folder = tempfile::tempdir()?;
    let inventory = |sites: usize| {
        let file = folder.path().join(format!("{sites}.csv"));
        let rows = lines(sites, |at| format!("site-{at},north,{at}\n"));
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
    let range = |count| Ok(lines(count, |at| format!(">={at}.1 <{at}.9 || ")) + "0");
    let path = |count| Ok(lines(count, |at| format!("/interface[name=eth{at}]")));
    let user_data = |count| Ok(lines(count, |at| format!("- path: /etc/file-{at}\n")));
    Ok(vec![
        growth("inputs-package", 30, package, |archive| {
            Package::read_complete(&Files::unpack(archive)?, &PackageDefaults::default()).map(drop)
        })?,
        growth("inputs-inventory", 1000, inventory, |file| {
            farside_fleet::inventory::read(Path::new(file)).map(drop)
        })?,
        growth("inputs-yaml", 500, documents, |text| {
            Ok(parse_documents(text.as_bytes()).map(drop)?)
        })?,
        growth("inputs-set", 100, assignments, |text| {
            Ok(set_values(&mut json!({}), text, SetMode::Typed)?)
        })?,
        growth("inputs-range", 4, range, |text| repeat(|| VersionRange::parse(text)))?,
        growth("inputs-path", 5, path, |text| repeat(|| text.parse::<gnmi::Path>()))?,
        growth("inputs-token", 100, user_data, |text| {
            repeat(|| Token::find_in(text).err().ok_or("it found a token"))
        })?,
        growth("inputs-frames", 1000, frames, |bytes| {
            tokio::task::block_in_place(|| Handle::current().block_on(read_through_tunnel(bytes)))
        })?,
    ])
}
