//! What the kernel and the API server say of a sandbox's hub.

use std::collections::BTreeMap;
use std::io::BufRead;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use farside_sandbox::Layout;
use jiff::Timestamp;
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;

/// The kernel counts processor time in these, whatever its own tick.
const TICKS_A_SECOND: f64 = 100.0;

/// Its folder in `/proc`.
pub(super) struct Process(pub PathBuf);

impl Process {
    /// `name` is `farside`, `etcd` or `kube-apiserver`.
    pub fn at_hub(layout: &Layout, name: &str) -> Result<Self> {
        Self::supervised(&layout.logs("hub"), name)
    }

    pub fn supervised(logs: &Path, name: &str) -> Result<Self> {
        let pid = std::fs::read_to_string(logs.join(format!("{name}.pid")));
        let pid = pid.with_context(|| format!("{name} is not running"))?;
        Ok(Self(PathBuf::from("/proc").join(pid)))
    }

    fn read(&self, file: &str) -> Result<String> {
        std::fs::read_to_string(self.0.join(file)).context("a process that is measured has ended")
    }

    /// `field` is `VmRSS`, or `VmHWM` for the most that it has been.
    pub fn mebibytes(&self, field: &str) -> Result<f64> {
        let kibibytes = self.read("status")?.lines().find_map(|line| {
            line.strip_prefix(field)?.trim_matches([':', '\t', ' ', 'k', 'B']).parse::<f64>().ok()
        });
        Ok(kibibytes.with_context(|| format!("the kernel gives no {field}"))? / 1024.0)
    }

    /// By its number in proc(5).
    fn statistic(&self, number: usize) -> Result<f64> {
        let all = self.read("stat")?;
        let field = all.rsplit(')').next().and_then(|rest| rest.split(' ').nth(number - 2));
        field.and_then(|text| text.parse().ok()).context("the kernel's figures do not parse")
    }

    pub fn processor_seconds(&self) -> Result<f64> {
        Ok((self.statistic(14)? + self.statistic(15)?) / TICKS_A_SECOND)
    }

    /// With that of the children that have ended.
    pub fn processor_seconds_with_children(&self) -> Result<f64> {
        Ok(self.processor_seconds()? + (self.statistic(16)? + self.statistic(17)?) / TICKS_A_SECOND)
    }

    pub fn children(&self) -> Result<Vec<Self>> {
        let threads = self.0.join("task").read_dir()?.flatten();
        let lists = threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
        let ids = Vec::from_iter(lists).join(" ");
        Ok(ids.split_whitespace().map(|id| Self(Path::new("/proc").join(id))).collect())
    }

    /// Its own and its children's. Until a child runs its program, it only shares its parent's.
    pub fn anonymous_mebibytes(&self) -> Result<f64> {
        let program = |process: &Self| process.0.join("exe").read_link().ok();
        let children = self.children()?.into_iter();
        let children = children.filter(|child| program(child) != program(self));
        Ok(self.mebibytes("RssAnon")?
            + children.filter_map(|child| child.mebibytes("RssAnon").ok()).sum::<f64>())
    }

    /// It grows with every child that ends, as none runs without touching a page.
    pub fn faults_of_children(&self) -> Result<f64> {
        self.statistic(11)
    }

    pub fn descriptors(&self) -> Result<f64> {
        Ok(self.0.join("fd").read_dir()?.count() as f64)
    }

    /// The sandbox starts it again.
    pub fn kill(self) -> Result<()> {
        let pid = self.0.file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
        Ok(kill_process(pid.context("it has no id")?, Signal::KILL)?)
    }
}

/// How many writes the hub has asked of the API server since a time, by resource. Those that were
/// refused count, and Leases do not. An empty `namespace` means all.
pub(super) fn count_writes(
    layout: &Layout,
    namespace: &str,
    since: Timestamp,
) -> Result<BTreeMap<String, f64>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Request {
        request_received_timestamp: Timestamp,
        object_ref: Target,
    }
    #[derive(Deserialize)]
    struct Target {
        resource: String,
        #[serde(default)]
        namespace: String,
    }
    let mut counts = BTreeMap::new();
    let mut reaches_back = false;
    for entry in layout.logs("hub").read_dir()?.flatten() {
        if !entry.file_name().to_string_lossy().starts_with("writes") {
            continue;
        }
        for line in std::io::BufReader::new(std::fs::File::open(entry.path())?).lines() {
            // The last may be half written.
            let Ok(request) = serde_json::from_str::<Request>(&line?) else { continue };
            let target = request.object_ref;
            if request.request_received_timestamp < since {
                reaches_back = true;
            } else if target.resource != "leases" && ["", &target.namespace].contains(&namespace) {
                *counts.entry(target.resource).or_default() += 1.0;
            }
        }
    }
    anyhow::ensure!(reaches_back, "the API server's audit log does not reach back far enough");
    Ok(counts)
}
