use farside_api::product::{Outcome, Probe};
use proptest::prelude::*;

use super::*;
use crate::Recipe;

/// A file and its content, or with `->` a link.
type Entry = (&'static str, &'static str);

const MACHINE: [Entry; 3] = [
    ("proc/meminfo", "MemTotal:       16777216 kB\nMemFree:         1 kB"),
    ("sys/devices/system/cpu/online", "0-3,8-11"),
    ("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "0"),
];
const BLUEFIELD: Entry = ("sys/bus/platform/devices/MLNXBF04:00/lifecycle_state", "Production");

fn host(entries: &[Entry]) -> Result<HostFacts, String> {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in entries {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content.strip_prefix("-> ") {
            Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            None => std::fs::write(path, format!("{content}\n")).unwrap(),
        }
    }
    HostFacts::of_tree(root.path())
}

fn node(entries: &[Entry]) -> Node {
    Node {
        host: host(&[&MACHINE, entries].concat()).into(),
        pod_cidr: Some("10.1.2.0/24".into()),
        ..Node::default()
    }
}

fn survey(cluster: Value, nodes: impl IntoIterator<Item = Node>) -> Survey {
    let nodes = nodes.into_iter().enumerate().map(|(at, node)| (format!("n{at}"), node));
    Survey { cluster: Ok(serde_json::from_value(cluster).unwrap()).into(), nodes: nodes.collect() }
}

fn judge(checks: Value, more: Value, survey: &Survey) -> Vec<Finding> {
    let part = json!({"name": "a", "chart": {"name": "c", "version": "1.0.0"}, "dataPlane": true, "values": {"env": [{"name": "ROUTER"}]}});
    let product =
        json!({"spec": {"name": "p", "version": "1.0.0", "components": [part], "checks": checks}});
    let recipe = Recipe::read(&Object::from_value(product).unwrap()).unwrap();
    let mut spec = json!({"product": "p", "version": "1.0.0", "registry": {"url": "oci://r.test"}});
    farside_manifest::merge_values(&mut spec, more);
    let spec = serde_json::from_value(spec).unwrap();
    let order = recipe.order("i", "core", &spec).unwrap();
    order.judge(survey, &order.components(None).unwrap())
}

fn said(check: Value, survey: &Survey) -> String {
    judge(json!([check]), json!({}), survey)
        .iter()
        .map(Finding::to_string)
        .collect::<Vec<_>>()
        .join("\n")
}

#[test]
fn each_piece_of_hardware_passes_and_fails() {
    let driver = ("sys/bus/pci/drivers/vfio-pci/new_id", "");
    let (most, module) =
        (("sys/class/net/p0/device/sriov_totalvfs", "16"), ("sys/module/openvswitch/refcnt", "1"));
    let scalable = [
        ("sys/class/net/sf/phys_port_name", "pf0sf1"),
        ("sys/class/net/sf/master", "-> ../ovs-system"),
        module,
    ];
    let of_host = [
        ("sys/class/net/h/phys_port_name", "c1pf0vf0"),
        ("sys/class/net/h/master", "-> ../ovs-system"),
    ];
    let probe = |probe: &str| json!({"probe": probe});
    let least = |probe: &str, minimum: Value| json!({"probe": probe, "minimum": minimum});
    let cases: &[(Value, &[Entry], &str)] = &[
        (least("Cpu", json!(8)), &[], "PASS Cpu on n0: found 8"),
        (least("Cpu", json!(9)), &[], "WARN Cpu on n0: found 8; needs 9 CPUs; choose"),
        (least("Memory", json!("16Gi")), &[], "PASS Memory on n0: found 16Gi"),
        (
            least("Memory", json!("16.5Gi")),
            &[],
            "WARN Memory on n0: found 16Gi; needs 16.5Gi of memory",
        ),
        (probe("Hugepages"), &[], "WARN Hugepages on n0: found 0"),
        (
            least("Hugepages", json!("3Gi")),
            &[
                (MACHINE[2].0, "512"),
                ("sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages", "2"),
            ],
            "PASS Hugepages on n0: found 3Gi",
        ),
        (probe("Vfio"), &[], "FAIL Vfio on n0: found no vfio-pci driver"),
        (probe("Vfio"), &[driver], "FAIL Vfio on n0: found vfio-pci with no IOMMU"),
        (probe("Vfio"), &[driver, ("sys/kernel/iommu_groups/0/type", "DMA")], "PASS"),
        (
            probe("Vfio"),
            &[driver, ("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y")],
            "PASS",
        ),
        (
            probe("VirtualFunctions"),
            &[],
            "WARN VirtualFunctions on n0: found 0; needs 1 virtual functions; turn SR-IOV on",
        ),
        (
            probe("VirtualFunctions"),
            &[most, ("sys/class/net/p0/device/sriov_numvfs", "0")],
            "WARN VirtualFunctions on n0: found 0; needs 1 virtual functions; write",
        ),
        (
            probe("VirtualFunctions"),
            &[
                most,
                ("sys/class/net/p0/device/sriov_numvfs", "2"),
                ("sys/class/net/rep/device", "-> ../p0/device"),
                ("sys/class/net/rep/phys_port_name", "pf0vf0"),
            ],
            "PASS VirtualFunctions on n0: found 2",
        ),
        (probe("Doca"), &[], "WARN Doca: found none; needs a DPU node"),
        (probe("Doca"), &[BLUEFIELD], "WARN Doca on n0: found none; needs DOCA 2.9.2 or later"),
        (
            probe("Doca"),
            &[BLUEFIELD, ("etc/mlnx-release", "DOCA_1.3.0_BSP_3.9.0_Ubuntu_20.04-6.signed")],
            "WARN Doca on n0: found 1.3.0",
        ),
        (
            probe("Doca"),
            &[
                ("sys/class/dmi/id/product_name", "BlueField-3 DPU"),
                ("etc/mlnx-release", "bf-bundle-2.10.0-31_25.02_ubuntu-22.04_prod"),
            ],
            "PASS Doca on n0: found 2.10.0",
        ),
        (
            probe("ScalableFunctions"),
            &[BLUEFIELD, ("sys/bus/auxiliary/devices/mlx5_core.eth.0/uevent", "")],
            "WARN ScalableFunctions on n0: found 0",
        ),
        (
            probe("ScalableFunctions"),
            &[BLUEFIELD, ("sys/bus/auxiliary/devices/mlx5_core.sf.2/sfnum", "1")],
            "PASS",
        ),
        (probe("OpenVswitch"), &[BLUEFIELD], "WARN OpenVswitch on n0: found no openvswitch module"),
        (
            probe("OpenVswitch"),
            &[&[BLUEFIELD, of_host[0]], &scalable[..]].concat(),
            "WARN OpenVswitch on n0: found pf0sf1; needs",
        ),
        (probe("OpenVswitch"), &[&[BLUEFIELD], &scalable[..], &of_host].concat(), "PASS"),
        (probe("DpuTaint"), &[BLUEFIELD], "WARN DpuTaint on n0: found none; needs the taint dpu"),
        (
            probe("HostRouting"),
            &[],
            "WARN HostRouting on n0: found none; needs an annotation called k8s.ovn.org/node-primary-ifaddr",
        ),
    ];
    for (check, entries, start) in cases {
        let said = said(check.clone(), &survey(json!({}), [node(entries)]));
        assert!(said.starts_with(start), "{start}: {said}");
    }
    let annotations = [("k8s.ovn.org/node-primary-ifaddr".into(), "{}".into())].into();
    let marked = survey(
        json!({}),
        [
            Node { taints: vec!["dpu".into()], ..node(&[BLUEFIELD]) },
            Node { annotations, ..node(&[]) },
        ],
    );
    assert!(said(probe("DpuTaint"), &marked).starts_with("PASS DpuTaint on n0"));
    assert!(said(probe("HostRouting"), &marked).starts_with("PASS HostRouting on n1"));
    assert_eq!(said(least("Cpu", json!(1)), &marked), "PASS Cpu on n0: found 8");
    assert!(host(&MACHINE[..1]).is_err() && host(&MACHINE[1..]).is_err());
}

#[test]
fn each_add_on_passes_and_fails() {
    let add_on = |ready| json!({"name": "x", "ready": ready});
    let calico = |pool: &str| json!({"cni": ["Calico"], "calicoPools": [pool]});
    let attached = json!({"networkAttachments": ["core/a", "other/b"]});
    for (check, facts, start) in [
        (
            json!({"probe": "CertManager"}),
            json!({}),
            "WARN CertManager: found none; needs cert-manager; install it",
        ),
        (json!({"probe": "CertManager"}), json!({"certManager": add_on(true)}), "PASS"),
        (json!({"probe": "SriovPlugin"}), json!({}), "WARN"),
        (
            json!({"probe": "Multus"}),
            json!({"multus": add_on(false)}),
            "FAIL Multus: found x with no ready pod",
        ),
        (
            json!({"probe": "Multus", "severity": "WARN", "remedy": "ask us"}),
            json!({}),
            "WARN Multus: found none; needs Multus; ask us",
        ),
        (
            json!({"probe": "ClusterIssuer", "names": "'ca'"}),
            json!({"clusterIssuers": {"ca": false, "b": true}}),
            "WARN ClusterIssuer: found b; needs a Ready ClusterIssuer called ca",
        ),
        (json!({"probe": "ClusterIssuer"}), json!({"clusterIssuers": {"b": true}}), "PASS"),
        (
            json!({"probe": "Cni"}),
            json!({}),
            "FAIL Cni: found none; needs one of the CNIs Calico, Flannel, OVN, VPC-CNI, OCI",
        ),
        (
            json!({"probe": "Cni", "names": "['OVN']"}),
            json!({"cni": ["Flannel"]}),
            "FAIL Cni: found Flannel",
        ),
        (json!({"probe": "Cni", "variable": "OTHER"}), json!({"cni": ["OCI"]}), "PASS"),
        (
            json!({"probe": "Cni"}),
            json!({"cni": ["Calico"]}),
            "FAIL Cni: found Calico, whose pools are none; needs a pod CIDR",
        ),
        (
            json!({"probe": "Cni"}),
            calico("10.2.0.0/16"),
            "FAIL Cni: found Calico, whose pools are 10.2.0.0/16; needs a pool that holds the pod CIDR 10.1.2.0/24",
        ),
        (
            json!({"probe": "Cni", "variable": "OTHER"}),
            calico("10.1.0.0/16"),
            "FAIL Cni: found Calico, whose pools are 10.1.0.0/16; needs the data plane's variable OTHER",
        ),
        (json!({"probe": "Cni", "variable": "ROUTER"}), calico("10.1.0.0/16"), "PASS"),
        (json!({"probe": "SriovConfig"}), json!({}), "FAIL"),
        (
            json!({"probe": "SriovConfig"}),
            json!({"sriovResources": {"a": false}, "brokenSriovConfigs": ["c"]}),
            "FAIL SriovConfig: found c, which is not JSON",
        ),
        (
            json!({"probe": "ScalableFunctionConfig"}),
            json!({"sriovResources": {"a": false}}),
            "WARN",
        ),
        (
            json!({"probe": "NetworkAttachments", "names": "['a', 'b']"}),
            attached.clone(),
            "FAIL NetworkAttachments: found a; needs a NetworkAttachmentDefinition called b; create it in the namespace core",
        ),
        (json!({"probe": "NetworkAttachments", "names": "['a', 'other/b']"}), attached, "PASS"),
        (json!({"probe": "Multus", "when": "false"}), json!({}), "SKIP"),
        (
            json!({"name": "Two", "expression": "facts.nodes.size() > 1", "found": "facts.nodes.size()", "needs": "2 nodes", "remedy": "add one"}),
            json!({}),
            "WARN Two: found 1; needs 2 nodes; add one",
        ),
        (
            json!({"name": "Odd", "scope": "Nodes", "expression": "node.nope", "needs": "x", "remedy": "y"}),
            json!({}),
            "WARN Odd on n0: it could not run: spec.checks[0].expression",
        ),
    ] {
        let said = said(check, &survey(facts, [node(&[])]));
        assert!(said.starts_with(start), "{start}: {said}");
    }
}

#[test]
fn the_summary_says_what_is_switched_off() {
    let settings = json!({"haltOnFail": false, "skip": ["Multus"]});
    let found = survey(json!({}), [node(&[]), node(&[])]);
    let findings = judge(
        json!([{"probe": "Multus"}, {"probe": "Vfio"}, {"probe": "Doca"}]),
        json!({"discovery": settings, "dpu": false}),
        &found,
    );
    let all = conditions(&serde_json::from_value(settings).unwrap(), Some(&found), &findings);
    assert_eq!(
        all.iter().map(|own| own.type_.as_str()).collect::<Vec<_>>(),
        ["EnvDiscoverySummary", "EnvDiscovery-n0", "EnvDiscovery-n1"]
    );
    let start = "FAIL: 0 passed, 0 warned, 2 failed. A FAIL halts nothing, as spec.discovery.haltOnFail is false. Switched off: Multus. FAIL Vfio on n0, n1: found";
    assert!(all[0].message.starts_with(start) && all[0].reason == "EnvDiscoveryFailed", "{all:?}");
}

proptest! {
    #[test]
    fn a_probe_that_could_not_run_never_passes_and_changes_no_value(lost in 1..8u8, is_dpu: bool) {
        let all: Vec<Probe> = crate::import::pattern().unwrap().spec.checks.iter().filter_map(|own| own.probe).collect();
        let check = |probe: &Probe| json!({"probe": probe, "minimum": matches!(probe, Probe::Cpu | Probe::Memory).then_some(1)});
        let earlier = survey(json!({"cni": ["OVN"]}), [node(&[]), node(if is_dpu { &[BLUEFIELD] } else { &[] })]);
        let mut now = earlier.clone();
        if lost & 1 == 1 {
            now.cluster = Err("no".into()).into();
        }
        for (_, node) in now.nodes.values_mut().enumerate().filter(|(at, _)| lost >> (at + 1) & 1 == 1) {
            node.host = Err("no".into()).into();
        }
        let now = now.after(&earlier);
        prop_assert_eq!(now.facts(), earlier.facts());
        let findings = judge(all.iter().map(check).collect(), json!({}), &now);
        for own in findings.iter().filter(|own| own.outcome == Outcome::Pass) {
            prop_assert!(own.node.as_ref().map_or(&now.cluster.error, |name| &now.nodes[name].host.error).is_none(), "{own}");
        }
        prop_assert!(!conditions(&Default::default(), Some(&now), &findings)[0].is_true());
    }
}
