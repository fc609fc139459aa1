//! What this machine is. A fact that cannot be read is left empty.

use std::path::Path;

use farside_api::site::{Disk, Facts, Interface};

/// `/sys/block` counts in these, whatever the disk's own sector is.
const SECTOR_BYTES: u64 = 512;

pub fn facts() -> Facts {
    let read = |file: &str| std::fs::read_to_string(file).unwrap_or_default().trim().to_owned();
    let field = |text: &str, name: &str| {
        Some(text.lines().find(|line| line.starts_with(name))?.split_once(':')?.1.trim().to_owned())
    };
    let processors = read("/proc/cpuinfo");
    let memory = field(&read("/proc/meminfo"), "MemTotal");
    let kibibytes = memory.and_then(|memory| memory.trim_end_matches(" kB").parse::<u64>().ok());

    let blocks = std::fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let sectors = |name: &str| read(&format!("/sys/block/{name}/size")).parse().unwrap_or(0);
    let disk = |name: String| Disk { bytes: SECTOR_BYTES.saturating_mul(sectors(&name)), name };
    let real = blocks.filter(|block| block.path().join("device").exists());
    let mut disks: Vec<_> =
        real.map(|block| disk(block.file_name().to_string_lossy().into())).collect();
    disks.sort_by(|a, b| a.name.cmp(&b.name));
    let interface =
        |name: String| Interface { mac: read(&format!("/sys/class/net/{name}/address")), name };
    Facts {
        hostname: read("/proc/sys/kernel/hostname"),
        firmware_uuid: Some(read("/sys/class/dmi/id/product_uuid")).filter(|uuid| !uuid.is_empty()),
        cpu_model: field(&processors, "model name").unwrap_or_default(),
        cpus: processors.lines().filter(|line| line.starts_with("processor")).count() as u32,
        memory_bytes: kibibytes.unwrap_or(0).saturating_mul(1024),
        disks,
        interfaces: crate::network::physical_interfaces(Path::new("/"))
            .into_iter()
            .map(interface)
            .collect(),
        ..Facts::default()
    }
}
