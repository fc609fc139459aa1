//! The built-in probes: what each requires of the facts, and how to fix a failure.

use std::collections::BTreeMap;

use farside_api::abbreviated_list;
use farside_api::product::{CheckScope, Probe, Severity};
use ipnet::IpNet;
use serde_json::Value;

use super::cluster::{AddOn, CNIS};
use super::{ClusterFacts, DiscoverySnapshot, HostFacts, NodeFacts};

const ROUTING_ANNOTATION: &str = "k8s.ovn.org/node-primary-ifaddr";
const UNITS: [(&str, u64); 8] = [
    ("Ti", 1 << 40),
    ("Gi", 1 << 30),
    ("Mi", 1 << 20),
    ("Ki", 1 << 10),
    ("T", 1_000_000_000_000),
    ("G", 1_000_000_000),
    ("M", 1_000_000),
    ("k", 1000),
];

#[derive(Clone, Copy)]
pub(crate) struct ProbeInfo {
    pub scope: CheckScope,
    pub severity: Severity,
    /// `None` if it takes no minimum, and empty if the check must give one.
    pub default_minimum: Option<&'static str>,
    pub takes_names: bool,
}

pub(crate) fn probe_info(probe: Probe) -> ProbeInfo {
    use CheckScope::*;
    use Probe::*;
    use Severity::*;
    let (scope, severity, default_minimum, takes_names) = match probe {
        CertManager | SriovPlugin | ScalableFunctionConfig => (Cluster, Warn, None, false),
        ClusterIssuer => (Cluster, Warn, None, true),
        Cni | SriovConfig | NetworkAttachments => (Cluster, Fail, None, true),
        Multus => (Cluster, Fail, None, false),
        DpuTaint | OpenVswitch => (Dpus, Warn, None, false),
        Doca => (Dpus, Warn, Some("2.9.2"), false),
        ScalableFunctions => (Dpus, Warn, Some("1"), false),
        Vfio => (DataPlane, Fail, None, false),
        Cpu | Memory => (DataPlane, Warn, Some(""), false),
        Hugepages => (DataPlane, Warn, Some("2Mi"), false),
        VirtualFunctions => (Hosts, Warn, Some("1"), false),
        HostRouting => (Hosts, Warn, None, true),
    };
    ProbeInfo { scope, severity, default_minimum, takes_names }
}

/// A threshold: one number, or the parts of a version.
#[derive(Debug, Default)]
pub(crate) struct Minimum {
    text: String,
    parts: Vec<u64>,
}

impl Minimum {
    pub fn parse(probe: Probe, text: &str) -> Option<Self> {
        let parts = if probe == Probe::Doca {
            text.split('.').map(|part| part.parse().ok()).collect::<Option<_>>()?
        } else {
            let unit =
                UNITS.iter().find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, *unit)));
            let (number, unit) = unit.unwrap_or((text, 1));
            let number = number.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
            vec![(number * unit as f64).ceil() as u64]
        };
        Some(Self { text: text.into(), parts })
    }
}

pub(crate) struct ProbeArgs {
    pub probe: Probe,
    pub minimum: Minimum,
    pub names: Vec<String>,
    pub variable: Option<String>,
}

/// What probes know of the cluster and of the instance.
pub(super) struct ProbeContext<'a> {
    pub snapshot: &'a DiscoverySnapshot,
    pub namespace: &'a str,
    pub dpu_taint: &'a str,
    /// A list of the values of each component in the data plane.
    pub data_plane_values: Value,
}

/// The result of a check that ran.
pub(super) struct CheckResult {
    pub passed: bool,
    pub found: String,
    pub needs: String,
    pub remedy: String,
}

impl CheckResult {
    pub fn new(passed: bool, found: impl ToString, needs: &str, remedy: &str) -> Self {
        Self { passed, found: found.to_string(), needs: needs.into(), remedy: remedy.into() }
    }
}

fn list_or_none(names: &[impl AsRef<str>]) -> String {
    if names.is_empty() { "none".into() } else { abbreviated_list(names, names.len()) }
}

/// Rounded down, so that too little never reads as enough.
fn format_bytes(count: u64) -> String {
    let (suffix, unit) = UNITS[..4].iter().find(|(_, unit)| count >= *unit).unwrap_or(&("", 1));
    format!("{}{suffix}", (count as f64 / *unit as f64 * 100.0).floor() / 100.0)
}

fn require_add_on(found: &Option<AddOn>, needs: &str) -> CheckResult {
    match found {
        None => CheckResult::new(false, "none", needs, "install it"),
        Some(AddOn { name, ready: true }) => CheckResult::new(true, name, needs, ""),
        Some(AddOn { name, .. }) => {
            let remedy = format!("`farside why {name}` shows the cause");
            CheckResult::new(false, format!("{name} with no ready pod"), needs, &remedy)
        }
    }
}

/// Requires all of `wanted`, or if that is empty, any one name.
fn require_names(found: &[&str], wanted: &[String], what: &str, remedy: &str) -> CheckResult {
    let missing: Vec<_> = wanted.iter().filter(|name| !found.contains(&name.as_str())).collect();
    let named = format!("{what} called {}", list_or_none(&missing));
    let needs = if missing.is_empty() { what } else { &named };
    CheckResult::new(!found.is_empty() && missing.is_empty(), list_or_none(found), needs, remedy)
}

fn true_keys(flags: &BTreeMap<String, bool>) -> Vec<&str> {
    flags.iter().filter(|(_, flag)| **flag).map(|(name, _)| name.as_str()).collect()
}

/// Whether Helm values have `variable` as a key, or as the name in a list of variables.
fn sets_variable(values: &Value, variable: &str) -> bool {
    match values {
        Value::Object(fields) => {
            fields.contains_key(variable)
                || values["name"] == variable
                || fields.values().any(|field| sets_variable(field, variable))
        }
        Value::Array(items) => items.iter().any(|item| sets_variable(item, variable)),
        _ => false,
    }
}

impl ProbeContext<'_> {
    fn probe_cni(&self, args: &ProbeArgs, facts: &ClusterFacts) -> CheckResult {
        let known = CNIS.map(|(name, _)| name.to_owned());
        let wanted = if args.names.is_empty() { &known[..] } else { &args.names };
        let is_wanted = |cni: &&String| wanted.iter().any(|name| name.eq_ignore_ascii_case(cni));
        let Some(cni) = facts.cni.iter().find(is_wanted) else {
            let needs = format!("one of the CNIs {}", wanted.join(", "));
            let remedy = "use a cluster that has one";
            return CheckResult::new(false, list_or_none(&facts.cni), &needs, remedy);
        };
        if cni != "Calico" {
            return CheckResult::new(true, cni, "", "");
        }
        let pools: Vec<IpNet> = facts.calico_pools.iter().flat_map(|pool| pool.parse()).collect();
        let nodes = self.snapshot.nodes.values();
        let mut cidrs = nodes.filter_map(|node| node.pod_cidr.as_ref()?.parse::<IpNet>().ok());
        let found = format!("Calico, whose pools are {}", list_or_none(&facts.calico_pools));
        if pools.is_empty() {
            CheckResult::new(false, found, "a pod CIDR", "create an IPPool that has the cluster's")
        } else if let Some(cidr) = cidrs.find(|cidr| !pools.iter().any(|pool| pool.contains(cidr)))
        {
            let needs = format!("a pool that holds the pod CIDR {cidr}");
            CheckResult::new(false, found, &needs, "make the IPPool agree with the cluster's")
        } else if let Some(variable) = &args.variable {
            let is_set = sets_variable(&self.data_plane_values, variable);
            let needs = format!("the data plane's variable {variable}");
            CheckResult::new(is_set, found, &needs, "set it in the instance's settings")
        } else {
            CheckResult::new(true, found, "", "")
        }
    }

    pub fn probe_cluster(&self, args: &ProbeArgs, facts: &ClusterFacts) -> CheckResult {
        let sriov_remedy = "add it to the resourceList in the SR-IOV plugin's ConfigMap, by default kube-system/sriovdp-config";
        let names = &args.names;
        match args.probe {
            Probe::CertManager => require_add_on(&facts.cert_manager, "cert-manager"),
            Probe::Multus => require_add_on(&facts.multus, "Multus"),
            Probe::SriovPlugin => {
                require_add_on(&facts.sriov_plugin, "the SR-IOV network device plugin")
            }
            Probe::Cni => self.probe_cni(args, facts),
            Probe::ClusterIssuer => {
                let remedy = "create it, or see why it is not Ready";
                let ready = true_keys(&facts.cluster_issuers);
                require_names(&ready, names, "a Ready ClusterIssuer", remedy)
            }
            Probe::SriovConfig if let Some(name) = facts.broken_sriov_configs.first() => {
                let found = format!("{name}, which is not JSON");
                CheckResult::new(false, found, "a resourceList", "correct it")
            }
            Probe::SriovConfig => {
                let found: Vec<_> = facts.sriov_resources.keys().map(String::as_str).collect();
                require_names(&found, names, "an SR-IOV resource", sriov_remedy)
            }
            Probe::ScalableFunctionConfig => {
                let needs = "an auxNetDevice resource whose auxTypes has sf";
                require_names(&true_keys(&facts.sriov_resources), &[], needs, sriov_remedy)
            }
            // NetworkAttachments: no other probe has the cluster as its scope.
            _ => {
                let all = facts.network_attachments.iter();
                let prefix = format!("{}/", self.namespace);
                let local = all.clone().filter_map(|name| name.strip_prefix(&prefix));
                let qualified = all.filter(|name| names.contains(name)).map(String::as_str);
                let found = Vec::from_iter(local.chain(qualified));
                let remedy = format!("create it in the namespace {}", self.namespace);
                require_names(&found, names, "a NetworkAttachmentDefinition", &remedy)
            }
        }
    }

    pub fn probe_node(&self, args: &ProbeArgs, node: &NodeFacts, host: &HostFacts) -> CheckResult {
        let Minimum { text: minimum, parts } = &args.minimum;
        let count = |count: u64, what: &str, remedy: &str| {
            CheckResult::new(parts[..] <= [count][..], count, &format!("{minimum} {what}"), remedy)
        };
        let size = |bytes, what, remedy| CheckResult {
            found: format_bytes(bytes),
            ..count(bytes, what, remedy)
        };
        let resize = "choose a smaller size, or a larger node";
        match args.probe {
            Probe::Cpu => count(host.cpus, "CPUs", resize),
            Probe::Memory => size(host.memory, "of memory", resize),
            Probe::Hugepages => {
                let remedy = "set hugepages= on the kernel's command line, and reboot";
                size(host.hugepages, "of hugepages", remedy)
            }
            Probe::ScalableFunctions => {
                let remedy = "add them with `devlink port add`, and set them active";
                count(host.scalable_functions, "scalable functions", remedy)
            }
            Probe::VirtualFunctions => {
                let counts = host.sriov.iter().map(|interface| interface.virtual_functions);
                let remedy = match host.sriov.is_empty() {
                    true => "turn SR-IOV on in the firmware",
                    false => "write a count to /sys/class/net/INTERFACE/device/sriov_numvfs",
                };
                count(counts.fold(0, u64::saturating_add), "virtual functions", remedy)
            }
            Probe::Doca => {
                let found = host.doca.as_deref().unwrap_or("none");
                let passed =
                    Minimum::parse(Probe::Doca, found).is_some_and(|found| found.parts >= *parts);
                let needs = format!("DOCA {minimum} or later");
                CheckResult::new(passed, found, &needs, "install that BlueField bundle on the DPU")
            }
            Probe::Vfio if !host.vfio => {
                let remedy = "run `modprobe vfio-pci`, and add it to /etc/modules-load.d";
                CheckResult::new(false, "no vfio-pci driver", "VFIO", remedy)
            }
            Probe::Vfio => {
                let found = if host.iommu { "vfio-pci" } else { "vfio-pci with no IOMMU" };
                let remedy = "turn it on in the firmware and on the kernel's command line";
                CheckResult::new(host.iommu, found, "an IOMMU", remedy)
            }
            Probe::OpenVswitch if !host.open_vswitch => {
                let remedy = "install it, and start it";
                CheckResult::new(false, "no openvswitch module", "Open vSwitch", remedy)
            }
            Probe::OpenVswitch => {
                let representors = || host.switched_ports.iter().filter(|port| port.contains("pf"));
                let passed = representors().any(|port| port.contains("sf"))
                    && representors().any(|port| !port.contains("sf"));
                let found = list_or_none(&host.switched_ports);
                let needs = "representors of a scalable function and of the host in Open vSwitch";
                CheckResult::new(passed, found, needs, "add them with `ovs-vsctl add-port`")
            }
            Probe::DpuTaint => {
                let key = self.dpu_taint;
                let passed = node.taints.iter().any(|taint| taint == key);
                let command = format!("kubectl taint node NODE {key}=true:NoSchedule");
                let remedy = format!("the operator adds it as it installs, or run `{command}`");
                let needs = format!("the taint {key}");
                CheckResult::new(passed, list_or_none(&node.taints), &needs, &remedy)
            }
            // HostRouting: no other probe has nodes as its scope.
            _ => {
                let default = [ROUTING_ANNOTATION.to_owned()];
                let wanted = if args.names.is_empty() { &default[..] } else { &args.names };
                let is_set = |key: &&str| node.annotations.get(*key).is_some_and(|v| !v.is_empty());
                let found: Vec<_> = wanted.iter().map(String::as_str).filter(is_set).collect();
                let remedy = "annotate the node with the address of its virtual function";
                require_names(&found, wanted, "an annotation", remedy)
            }
        }
    }
}
