//! What one machine has, from sysfs and procfs. It holds nothing that varies between runs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use farside_api::product::SriovInterface;
use farside_api::{Result, transient};
use serde::{Deserialize, Serialize};

/// Interfaces that come and go with pods and Services.
const POD_INTERFACES: [&str; 9] =
    ["veth", "cali", "lxc", "eni", "cni", "kube-", "tunl", "vxlan.", "flannel"];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct HostFacts {
    pub dpu: bool,
    pub doca: Option<String>,
    pub cpus: u64,
    /// In bytes, as is `hugepages`.
    pub memory: u64,
    pub hugepages: u64,
    pub vfio: bool,
    /// An IOMMU is on, or VFIO may do without one.
    pub iommu: bool,
    pub sriov: Vec<SriovInterface>,
    pub scalable_functions: u64,
    pub open_vswitch: bool,
    /// The switch's own name for each representor in Open vSwitch, such as `pf0sf1`.
    pub switched_ports: Vec<String>,
    pub addresses: BTreeMap<String, Vec<String>>,
}

fn read(file: PathBuf) -> Option<String> {
    Some(std::fs::read_to_string(file).ok()?.trim().into())
}

fn read_number(file: PathBuf) -> Option<u64> {
    read(file)?.parse().ok()
}

/// Each entry's name and path, by name.
fn list_dir(folder: PathBuf) -> BTreeMap<String, PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    all.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect()
}

/// Of a list such as `0-3,8`.
fn count_cpus(list: &str) -> Option<u64> {
    list.split(',').try_fold(0u64, |count, range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let span = last.parse::<u64>().ok()?.checked_sub(first.parse().ok()?)?;
        count.checked_add(span.checked_add(1)?)
    })
}

/// From `bf-bundle-2.9.2-31_25.02_ubuntu-22.04_prod`, or the older `DOCA_1.3.0_BSP_3.9.0`.
fn doca_version(release: &str) -> Option<String> {
    let rest =
        ["bf-bundle-", "DOCA_v", "DOCA_"].iter().find_map(|prefix| release.strip_prefix(prefix))?;
    Some(rest.split(['-', '_']).next()?.into())
}

impl HostFacts {
    /// With the addresses of this process's network, which in a Job is the host's.
    pub fn collect(root: &Path) -> Result<Self> {
        let mut facts = Self::from_files(root)?;
        let interfaces = if_addrs::get_if_addrs();
        for interface in interfaces.map_err(|e| transient!("cannot list the addresses: {e}"))? {
            let is_pods = POD_INTERFACES.iter().any(|prefix| interface.name.starts_with(prefix));
            if !interface.is_loopback() && !interface.is_link_local() && !is_pods {
                let length = match &interface.addr {
                    if_addrs::IfAddr::V4(address) => address.prefixlen,
                    if_addrs::IfAddr::V6(address) => address.prefixlen,
                };
                let address = format!("{}/{length}", interface.ip());
                facts.addresses.entry(interface.name).or_default().push(address);
            }
        }
        facts.addresses.values_mut().for_each(|addresses| addresses.sort());
        Ok(facts)
    }

    pub(super) fn from_files(root: &Path) -> Result<Self> {
        let at = |path: &str| root.join(path);
        let kibibytes = |text: &str| {
            text.trim().trim_end_matches("kB").trim().parse::<u64>().ok()?.checked_mul(1024)
        };
        let memory = read(at("proc/meminfo")).and_then(|all| {
            kibibytes(all.lines().find_map(|line| line.strip_prefix("MemTotal:"))?)
        });
        let cpus = read(at("sys/devices/system/cpu/online")).and_then(|list| count_cpus(&list));
        let pool_bytes = |(name, folder): (String, PathBuf)| {
            kibibytes(name.strip_prefix("hugepages-")?)?
                .checked_mul(read_number(folder.join("nr_hugepages"))?)
        };
        let interfaces = list_dir(at("sys/class/net"));
        let sriov_interface = |(name, folder): (&String, &PathBuf)| {
            // A representor shares its physical function's device.
            let is_representor =
                read(folder.join("phys_port_name")).is_some_and(|port| port.contains("pf"));
            let capacity = read_number(folder.join("device/sriov_totalvfs"))
                .filter(|total| *total > 0 && !is_representor)?;
            let virtual_functions = read_number(folder.join("device/sriov_numvfs"))?;
            Some(SriovInterface { name: name.clone(), capacity, virtual_functions })
        };
        let is_switched = |folder: &&PathBuf| {
            folder.join("master").read_link().is_ok_and(|master| master.ends_with("ovs-system"))
        };
        let auxiliary = list_dir(at("sys/bus/auxiliary/devices")).into_values();
        let pools = list_dir(at("sys/kernel/mm/hugepages")).into_iter();
        let switched = interfaces.values().filter(is_switched);
        Ok(Self {
            // The boot controller is seen only from a BlueField's own cores, and not from its host.
            dpu: at("sys/bus/platform/devices/MLNXBF04:00").exists()
                || read(at("sys/class/dmi/id/product_name"))
                    .is_some_and(|name| name.contains("BlueField")),
            doca: read(at("etc/mlnx-release")).and_then(|release| doca_version(&release)),
            cpus: cpus.ok_or(transient!("cannot read /sys/devices/system/cpu/online"))?,
            memory: memory.ok_or(transient!("cannot read MemTotal in /proc/meminfo"))?,
            hugepages: pools.filter_map(pool_bytes).fold(0, u64::saturating_add),
            vfio: at("sys/bus/pci/drivers/vfio-pci").exists(),
            iommu: !list_dir(at("sys/kernel/iommu_groups")).is_empty()
                || read(at("sys/module/vfio/parameters/enable_unsafe_noiommu_mode"))
                    .is_some_and(|mode| mode == "Y"),
            sriov: interfaces.iter().filter_map(sriov_interface).collect(),
            scalable_functions: auxiliary.filter(|dev| dev.join("sfnum").exists()).count() as u64,
            open_vswitch: at("sys/module/openvswitch").exists(),
            switched_ports: switched.filter_map(|port| read(port.join("phys_port_name"))).collect(),
            addresses: BTreeMap::new(),
        })
    }
}
