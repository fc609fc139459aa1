//! Farside's own probes: what each needs of the facts, and how to mend its lack.

use farside_api::product::{Probe, Scope, Severity};
use farside_api::some_of;
use ipnet::IpNet;
use serde_json::Value;

use super::cluster::{AddOn, CNIS};
use super::{ClusterFacts, HostFacts, Node, Survey};
use crate::Order;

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
pub(crate) struct Traits {
    pub scope: Scope,
    pub severity: Severity,
    /// The default, if it takes one. An empty one must be given.
    pub minimum: Option<&'static str>,
    pub has_names: bool,
}

pub(crate) fn traits(probe: Probe) -> Traits {
    use {Probe::*, Scope::*, Severity::*};
    let (scope, severity, minimum, has_names) = match probe {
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
    Traits { scope, severity, minimum, has_names }
}

/// One number, or the parts of a version.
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
            vec![(number.parse::<f64>().ok().filter(|own| *own >= 0.0)? * unit as f64).ceil() as u64]
        };
        Some(Self { text: text.into(), parts })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Terms {
    pub minimum: Minimum,
    pub names: Vec<String>,
    pub variable: Option<String>,
}

/// What a check made of the facts.
pub(super) struct Ruling {
    pub holds: bool,
    pub found: String,
    pub needs: String,
    pub remedy: String,
}

fn ruling(
    holds: bool,
    found: impl ToString,
    needs: impl ToString,
    remedy: impl ToString,
) -> Ruling {
    Ruling { holds, found: found.to_string(), needs: needs.to_string(), remedy: remedy.to_string() }
}

fn listed(names: &[impl AsRef<str>]) -> String {
    if names.is_empty() { "none".into() } else { some_of(names, names.len()) }
}

/// Rounded down, so that too little never reads as enough.
fn bytes(count: u64) -> String {
    let (suffix, unit) = UNITS[..4].iter().find(|(_, unit)| count >= *unit).unwrap_or(&("", 1));
    format!("{}{suffix}", (count as f64 / *unit as f64 * 100.0).floor() / 100.0)
}

fn runs(found: &Option<AddOn>, what: &str) -> Ruling {
    match found {
        None => ruling(false, "none", what, "install it"),
        Some(AddOn { name, ready: true }) => ruling(true, name, what, ""),
        Some(AddOn { name, .. }) => ruling(
            false,
            format!("{name} with no ready pod"),
            what,
            format!("`farside why {name}` says what ails it"),
        ),
    }
}

/// All of `wanted`, or if that is empty, any one.
fn has_all(found: &[&str], wanted: &[String], what: &str, remedy: &str) -> Ruling {
    let lacking: Vec<_> = wanted.iter().filter(|name| !found.contains(&name.as_str())).collect();
    let needs = if lacking.is_empty() {
        what.into()
    } else {
        format!("{what} called {}", listed(&lacking))
    };
    ruling(!found.is_empty() && lacking.is_empty(), listed(found), needs, remedy)
}

/// As a key, or as the name in a list of variables.
fn sets(values: &Value, variable: &str) -> bool {
    match values {
        Value::Object(fields) => {
            fields.contains_key(variable)
                || values["name"] == variable
                || fields.values().any(|own| sets(own, variable))
        }
        Value::Array(items) => items.iter().any(|own| sets(own, variable)),
        _ => false,
    }
}

fn cni(terms: &Terms, facts: &ClusterFacts, survey: &Survey, data_plane: &Value) -> Ruling {
    let wanted = if terms.names.is_empty() {
        CNIS.map(|(name, _)| name.to_owned()).into()
    } else {
        terms.names.clone()
    };
    let Some(cni) =
        facts.cni.iter().find(|own| wanted.iter().any(|name| name.eq_ignore_ascii_case(own)))
    else {
        return ruling(
            false,
            listed(&facts.cni),
            format!("one of the CNIs {}", wanted.join(", ")),
            "use a cluster that has one",
        );
    };
    if cni != "Calico" {
        return ruling(true, cni, "", "");
    }
    let pools: Vec<IpNet> =
        facts.calico_pools.iter().filter_map(|pool| pool.parse().ok()).collect();
    let mut cidrs =
        survey.nodes.values().filter_map(|node| node.pod_cidr.as_ref()?.parse::<IpNet>().ok());
    let (stray, found) = (
        cidrs.find(|cidr| !pools.iter().any(|pool| pool.contains(cidr))),
        format!("Calico, whose pools are {}", listed(&facts.calico_pools)),
    );
    match (stray, &terms.variable) {
        _ if pools.is_empty() => {
            ruling(false, found, "a pod CIDR", "create an IPPool that has the cluster's")
        }
        (Some(cidr), _) => ruling(
            false,
            found,
            format!("a pool that holds the pod CIDR {cidr}"),
            "make the IPPool agree with the cluster's",
        ),
        (_, Some(variable)) => ruling(
            sets(data_plane, variable),
            found,
            format!("the data plane's variable {variable}"),
            "set it in the instance's settings",
        ),
        _ => ruling(true, found, "", ""),
    }
}

/// `data_plane` is a list of those parts' values.
pub(super) fn of_cluster(
    probe: Probe,
    terms: &Terms,
    facts: &ClusterFacts,
    (order, survey, data_plane): (&Order, &Survey, &Value),
) -> Ruling {
    fn keys(all: &std::collections::BTreeMap<String, bool>, only_true: bool) -> Vec<&str> {
        all.iter().filter(|(_, is)| **is || !only_true).map(|(name, _)| name.as_str()).collect()
    }
    let config = "add it to the resourceList in the SR-IOV plugin's ConfigMap, by default kube-system/sriovdp-config";
    match probe {
        Probe::CertManager => runs(&facts.cert_manager, "cert-manager"),
        Probe::Multus => runs(&facts.multus, "Multus"),
        Probe::SriovPlugin => runs(&facts.sriov_plugin, "the SR-IOV network device plugin"),
        Probe::Cni => cni(terms, facts, survey, data_plane),
        Probe::ClusterIssuer => has_all(
            &keys(&facts.cluster_issuers, true),
            &terms.names,
            "a Ready ClusterIssuer",
            "create it, or see why it is not Ready",
        ),
        Probe::SriovConfig if let Some(name) = facts.broken_sriov_configs.first() => {
            ruling(false, format!("{name}, which is not JSON"), "a resourceList", "correct it")
        }
        Probe::SriovConfig => has_all(
            &keys(&facts.sriov_resources, false),
            &terms.names,
            "an SR-IOV resource",
            config,
        ),
        Probe::ScalableFunctionConfig => has_all(
            &keys(&facts.sriov_resources, true),
            &[],
            "an auxNetDevice resource whose auxTypes has sf",
            config,
        ),
        _ => {
            let is_named = |own: &&String| terms.names.contains(own);
            let near = facts
                .network_attachments
                .iter()
                .filter_map(|own| own.strip_prefix(order.namespace)?.strip_prefix('/'));
            let found: Vec<_> = near
                .chain(facts.network_attachments.iter().filter(is_named).map(String::as_str))
                .collect();
            has_all(
                &found,
                &terms.names,
                "a NetworkAttachmentDefinition",
                &format!("create it in the namespace {}", order.namespace),
            )
        }
    }
}

pub(super) fn of_node(
    probe: Probe,
    terms: &Terms,
    node: &Node,
    host: &HostFacts,
    order: &Order,
) -> Ruling {
    let least = |amount: u64, found: String, what: &str, remedy: &str| {
        ruling(
            terms.minimum.parts[..] <= [amount][..],
            found,
            format!("{} {what}", terms.minimum.text),
            remedy,
        )
    };
    let counted = |amount: u64, what, remedy| least(amount, amount.to_string(), what, remedy);
    match probe {
        Probe::Cpu => counted(host.cpus, "CPUs", "choose a smaller size, or a larger node"),
        Probe::Memory => least(
            host.memory,
            bytes(host.memory),
            "of memory",
            "choose a smaller size, or a larger node",
        ),
        Probe::Hugepages => least(
            host.hugepages,
            bytes(host.hugepages),
            "of hugepages",
            "set hugepages= on the kernel's command line, and reboot",
        ),
        Probe::ScalableFunctions => counted(
            host.scalable_functions,
            "scalable functions",
            "add them with `devlink port add`, and set them active",
        ),
        Probe::VirtualFunctions => {
            let all =
                host.sriov.iter().map(|own| own.virtual_functions).fold(0, u64::saturating_add);
            let remedy = if host.sriov.is_empty() {
                "turn SR-IOV on in the firmware"
            } else {
                "write a count to /sys/class/net/INTERFACE/device/sriov_numvfs"
            };
            counted(all, "virtual functions", remedy)
        }
        Probe::Doca => {
            let found = host.doca.as_deref().and_then(|own| Minimum::parse(probe, own));
            let holds = found.is_some_and(|found| found.parts >= terms.minimum.parts);
            ruling(
                holds,
                host.doca.as_deref().unwrap_or("none"),
                format!("DOCA {} or later", terms.minimum.text),
                "install that BlueField bundle on the DPU",
            )
        }
        Probe::Vfio if !host.vfio => ruling(
            false,
            "no vfio-pci driver",
            "VFIO",
            "run `modprobe vfio-pci`, and add it to /etc/modules-load.d",
        ),
        Probe::Vfio => {
            let found = if host.iommu { "vfio-pci" } else { "vfio-pci with no IOMMU" };
            ruling(
                host.iommu,
                found,
                "an IOMMU",
                "turn it on in the firmware and on the kernel's command line",
            )
        }
        Probe::OpenVswitch if !host.open_vswitch => {
            ruling(false, "no openvswitch module", "Open vSwitch", "install it, and start it")
        }
        Probe::OpenVswitch => {
            let has = |is_scalable| {
                host.switched_ports
                    .iter()
                    .any(|port| port.contains("pf") && port.contains("sf") == is_scalable)
            };
            let needs = "representors of a scalable function and of the host in Open vSwitch";
            ruling(
                has(true) && has(false),
                listed(&host.switched_ports),
                needs,
                "add them with `ovs-vsctl add-port`",
            )
        }
        Probe::DpuTaint => {
            let key = order.recipe.spec.dpu.taint();
            let remedy = format!(
                "the operator adds it as it installs, or run `kubectl taint node NODE {key}=true:NoSchedule`"
            );
            ruling(
                node.taints.iter().any(|own| own == key),
                listed(&node.taints),
                format!("the taint {key}"),
                remedy,
            )
        }
        _ => {
            let usual = [ROUTING_ANNOTATION.to_owned()];
            let wanted = if terms.names.is_empty() { &usual[..] } else { &terms.names };
            let found: Vec<_> = wanted
                .iter()
                .map(String::as_str)
                .filter(|key| node.annotations.get(*key).is_some_and(|own| !own.is_empty()))
                .collect();
            has_all(
                &found,
                wanted,
                "an annotation",
                "annotate the node with the address of its virtual function",
            )
        }
    }
}
