use farside_api::product::{Outcome, Probe};
use proptest::prelude::*;

use super::*;
use crate::CompiledProduct;

/// A file and its content, or with `->` a link.
type Entry = (&'static str, &'static str);

const MACHINE: [Entry; 3] = [
    ("proc/meminfo", "MemTotal:       16777216 kB\nMemFree:         1 kB"),
    ("sys/devices/system/cpu/online", "0-3,8-11"),
    ("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "0"),
];
const BLUEFIELD: Entry = ("sys/bus/platform/devices/MLNXBF04:00/lifecycle_state", "Production");

fn host(entries: &[Entry]) -> Result<HostFacts> {
    let root = tempfile::tempdir().unwrap();
    for (path, content) in entries {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        match content.strip_prefix("-> ") {
            Some(target) => std::os::unix::fs::symlink(target, path).unwrap(),
            None => std::fs::write(path, format!("{content}\n")).unwrap(),
        }
    }
    HostFacts::from_files(root.path())
}

fn node(entries: &[Entry]) -> NodeFacts {
    let host = host(&[&MACHINE, entries].concat()).into();
    NodeFacts { host, pod_cidr: Some("10.1.2.0/24".into()), ..NodeFacts::default() }
}

fn snapshot(cluster: Value, nodes: impl IntoIterator<Item = NodeFacts>) -> DiscoverySnapshot {
    let nodes = nodes.into_iter().enumerate().map(|(index, node)| (format!("n{index}"), node));
    DiscoverySnapshot {
        cluster: Ok(serde_json::from_value(cluster).unwrap()).into(),
        nodes: nodes.collect(),
    }
}

fn run_checks(checks: Value, overrides: Value, snapshot: &DiscoverySnapshot) -> Vec<Finding> {
    let component = json!({"name": "a", "chart": {"name": "c", "version": "1.0.0"}, "dataPlane": true, "values": {"env": [{"name": "ROUTER"}]}});
    let product = json!({"spec": {"name": "p", "version": "1.0.0", "components": [component], "checks": checks}});
    let compiled = CompiledProduct::read(&Object::from_value(product).unwrap()).unwrap();
    let mut spec = json!({"product": "p", "version": "1.0.0", "registry": {"url": "oci://r.test"}});
    farside_manifest::merge_values(&mut spec, overrides);
    let spec = serde_json::from_value(spec).unwrap();
    let resolved = compiled.resolve("i", "core", &spec).unwrap();
    resolved.evaluate_checks(snapshot, &resolved.components(None).unwrap())
}

fn describe(check: Value, snapshot: &DiscoverySnapshot) -> String {
    let results = run_checks(json!([check]), json!({}), snapshot);
    Vec::from_iter(results.iter().map(Finding::to_string)).join("\n")
}

fn probe(name: &str) -> Value {
    json!({"probe": name})
}

#[test]
fn each_piece_of_hardware_passes_and_fails() {
    let check = |check: &Value, entries: &[Entry], prefix: &str| {
        let message = describe(check.clone(), &snapshot(json!({}), [node(entries)]));
        assert!(message.starts_with(prefix), "{prefix}: {message}");
    };
    let at_least = |probe: &str, minimum: Value| json!({"probe": probe, "minimum": minimum});
    check(&at_least("Cpu", json!(8)), &[], "PASS Cpu on n0: found 8");
    check(&at_least("Cpu", json!(9)), &[], "WARN Cpu on n0: found 8; needs 9 CPUs; choose");
    let memory = |minimum: &str| at_least("Memory", json!(minimum));
    check(&memory("16Gi"), &[], "PASS Memory on n0: found 16Gi");
    check(&memory("16.5Gi"), &[], "WARN Memory on n0: found 16Gi; needs 16.5Gi of memory");
    let gigantic = "sys/kernel/mm/hugepages/hugepages-1048576kB/nr_hugepages";
    let pools = [(MACHINE[2].0, "512"), (gigantic, "2")];
    check(&probe("Hugepages"), &[], "WARN Hugepages on n0: found 0");
    check(&at_least("Hugepages", json!("3Gi")), &pools, "PASS Hugepages on n0: found 3Gi");

    let vfio = &probe("Vfio");
    let driver = ("sys/bus/pci/drivers/vfio-pci/new_id", "");
    check(vfio, &[], "FAIL Vfio on n0: found no vfio-pci driver");
    check(vfio, &[driver], "FAIL Vfio on n0: found vfio-pci with no IOMMU");
    check(vfio, &[driver, ("sys/kernel/iommu_groups/0/type", "DMA")], "PASS");
    check(vfio, &[driver, ("sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "Y")], "PASS");

    let vfs = &probe("VirtualFunctions");
    let total = ("sys/class/net/p0/device/sriov_totalvfs", "16");
    let enabled = |count| ("sys/class/net/p0/device/sriov_numvfs", count);
    let none = "WARN VirtualFunctions on n0: found 0; needs 1 virtual functions";
    check(vfs, &[], &format!("{none}; turn SR-IOV on"));
    check(vfs, &[total, enabled("0")], &format!("{none}; write"));
    let device = ("sys/class/net/rep/device", "-> ../p0/device");
    let port = ("sys/class/net/rep/phys_port_name", "pf0vf0");
    check(vfs, &[total, enabled("2"), device, port], "PASS VirtualFunctions on n0: found 2");

    let doca = &probe("Doca");
    check(doca, &[], "WARN Doca: found none; needs a DPU node");
    check(doca, &[BLUEFIELD], "WARN Doca on n0: found none; needs DOCA 2.9.2 or later");
    let old = ("etc/mlnx-release", "DOCA_1.3.0_BSP_3.9.0_Ubuntu_20.04-6.signed");
    check(doca, &[BLUEFIELD, old], "WARN Doca on n0: found 1.3.0");
    let model = ("sys/class/dmi/id/product_name", "BlueField-3 DPU");
    let new = ("etc/mlnx-release", "bf-bundle-2.10.0-31_25.02_ubuntu-22.04_prod");
    check(doca, &[model, new], "PASS Doca on n0: found 2.10.0");

    let sfs = &probe("ScalableFunctions");
    let ethernet = ("sys/bus/auxiliary/devices/mlx5_core.eth.0/uevent", "");
    check(sfs, &[BLUEFIELD, ethernet], "WARN ScalableFunctions on n0: found 0");
    check(sfs, &[BLUEFIELD, ("sys/bus/auxiliary/devices/mlx5_core.sf.2/sfnum", "1")], "PASS");

    let ovs = &probe("OpenVswitch");
    let switch = [
        BLUEFIELD,
        ("sys/module/openvswitch/refcnt", "1"),
        ("sys/class/net/sf/phys_port_name", "pf0sf1"),
        ("sys/class/net/sf/master", "-> ../ovs-system"),
        ("sys/class/net/h/phys_port_name", "c1pf0vf0"),
        ("sys/class/net/h/master", "-> ../ovs-system"),
    ];
    check(ovs, &[BLUEFIELD], "WARN OpenVswitch on n0: found no openvswitch module");
    check(ovs, &switch[..switch.len() - 1], "WARN OpenVswitch on n0: found pf0sf1; needs");
    check(ovs, &switch, "PASS");

    check(&probe("DpuTaint"), &[BLUEFIELD], "WARN DpuTaint on n0: found none; needs the taint dpu");
    let unrouted = "WARN HostRouting on n0: found none; needs an annotation called k8s.ovn.org/node-primary-ifaddr";
    check(&probe("HostRouting"), &[], unrouted);
    let annotations = [("k8s.ovn.org/node-primary-ifaddr".into(), "{}".into())].into();
    let tainted = NodeFacts { taints: vec!["dpu".into()], ..node(&[BLUEFIELD]) };
    let marked = snapshot(json!({}), [tainted, NodeFacts { annotations, ..node(&[]) }]);
    assert!(describe(probe("DpuTaint"), &marked).starts_with("PASS DpuTaint on n0"));
    assert!(describe(probe("HostRouting"), &marked).starts_with("PASS HostRouting on n1"));
    assert_eq!(describe(at_least("Cpu", json!(1)), &marked), "PASS Cpu on n0: found 8");
    assert!(host(&MACHINE[..1]).is_err() && host(&MACHINE[1..]).is_err());
}

#[test]
fn each_add_on_passes_and_fails() {
    let check = |check: Value, facts: Value, prefix: &str| {
        let message = describe(check, &snapshot(facts, [node(&[])]));
        assert!(message.starts_with(prefix), "{prefix}: {message}");
    };
    let check_bare = |spec: Value, prefix: &str| check(spec, json!({}), prefix);
    let named = |probe: &str, names: &str| json!({"probe": probe, "names": names});

    let add_on = |key: &str, ready: bool| json!({key: {"name": "x", "ready": ready}});
    check_bare(
        probe("CertManager"),
        "WARN CertManager: found none; needs cert-manager; install it",
    );
    check(probe("CertManager"), add_on("certManager", true), "PASS");
    check_bare(probe("SriovPlugin"), "WARN");
    check(probe("Multus"), add_on("multus", false), "FAIL Multus: found x with no ready pod");
    let overridden = json!({"probe": "Multus", "severity": "WARN", "remedy": "ask us"});
    check_bare(overridden, "WARN Multus: found none; needs Multus; ask us");
    check_bare(json!({"probe": "Multus", "when": "false"}), "SKIP");

    let issuers = json!({"clusterIssuers": {"ca": false, "b": true}});
    let unready = "WARN ClusterIssuer: found b; needs a Ready ClusterIssuer called ca";
    check(named("ClusterIssuer", "'ca'"), issuers, unready);
    check(probe("ClusterIssuer"), json!({"clusterIssuers": {"b": true}}), "PASS");

    let calico = |pool: &str| json!({"cni": ["Calico"], "calicoPools": [pool]});
    let variable = |name: &str| json!({"probe": "Cni", "variable": name});
    let no_cni = "FAIL Cni: found none; needs one of the CNIs Calico, Flannel, OVN, VPC-CNI, OCI";
    check_bare(probe("Cni"), no_cni);
    check(named("Cni", "['OVN']"), json!({"cni": ["Flannel"]}), "FAIL Cni: found Flannel");
    check(variable("OTHER"), json!({"cni": ["OCI"]}), "PASS");
    let found = "FAIL Cni: found Calico, whose pools are";
    check(probe("Cni"), json!({"cni": ["Calico"]}), &format!("{found} none; needs a pod CIDR"));
    let outside = format!("{found} 10.2.0.0/16; needs a pool that holds the pod CIDR 10.1.2.0/24");
    check(probe("Cni"), calico("10.2.0.0/16"), &outside);
    let unset = format!("{found} 10.1.0.0/16; needs the data plane's variable OTHER");
    check(variable("OTHER"), calico("10.1.0.0/16"), &unset);
    check(variable("ROUTER"), calico("10.1.0.0/16"), "PASS");

    check_bare(probe("SriovConfig"), "FAIL");
    let broken = json!({"sriovResources": {"a": false}, "brokenSriovConfigs": ["c"]});
    check(probe("SriovConfig"), broken, "FAIL SriovConfig: found c, which is not JSON");
    check(probe("ScalableFunctionConfig"), json!({"sriovResources": {"a": false}}), "WARN");

    let attached = json!({"networkAttachments": ["core/a", "other/b"]});
    let missing = "FAIL NetworkAttachments: found a; needs a NetworkAttachmentDefinition called b; create it in the namespace core";
    check(named("NetworkAttachments", "['a', 'b']"), attached.clone(), missing);
    check(named("NetworkAttachments", "['a', 'other/b']"), attached, "PASS");

    let two = json!({"name": "Two", "expression": "facts.nodes.size() > 1", "found": "facts.nodes.size()", "needs": "2 nodes", "remedy": "add one"});
    check_bare(two, "WARN Two: found 1; needs 2 nodes; add one");
    let odd = json!({"name": "Odd", "scope": "Nodes", "expression": "node.nope", "needs": "x", "remedy": "y"});
    check_bare(odd, "WARN Odd on n0: it could not run: spec.checks[0].expression");
}

#[test]
fn the_summary_says_what_is_switched_off() {
    let settings = json!({"haltOnFail": false, "skip": ["Multus"]});
    let found = snapshot(json!({}), [node(&[]), node(&[])]);
    let checks = json!(["Multus", "Vfio", "Doca"].map(probe));
    let results = run_checks(checks, json!({"discovery": settings, "dpu": false}), &found);
    let all = conditions(&serde_json::from_value(settings).unwrap(), Some(&found), &results);
    let types: Vec<_> = all.iter().map(|condition| condition.type_.as_str()).collect();
    assert_eq!(types, ["EnvDiscoverySummary", "EnvDiscovery-n0", "EnvDiscovery-n1"]);
    let prefix = "FAIL: 0 passed, 0 warned, 2 failed. A FAIL halts nothing, as spec.discovery.haltOnFail is false. Switched off: Multus. FAIL Vfio on n0, n1: found";
    assert!(all[0].message.starts_with(prefix) && all[0].reason == "EnvDiscoveryFailed", "{all:?}");
}

proptest! {
    #[test]
    fn a_probe_that_could_not_run_never_passes_and_changes_no_value(lost in 1..8u8, is_dpu: bool) {
        let all: Vec<Probe> = crate::import::pattern().unwrap().spec.checks.iter().filter_map(|check| check.probe).collect();
        let check = |probe: &Probe| json!({"probe": probe, "minimum": matches!(probe, Probe::Cpu | Probe::Memory).then_some(1)});
        let earlier = snapshot(json!({"cni": ["OVN"]}), [node(&[]), node(if is_dpu { &[BLUEFIELD] } else { &[] })]);
        let mut now = earlier.clone();
        if lost & 1 == 1 {
            now.cluster = Err(transient!("no")).into();
        }
        for (_, node) in now.nodes.values_mut().enumerate().filter(|(index, _)| lost >> (index + 1) & 1 == 1) {
            node.host = Err(transient!("no")).into();
        }
        let now = now.with_fallback(&earlier);
        prop_assert_eq!(now.facts(), earlier.facts());
        let results = run_checks(all.iter().map(check).collect(), json!({}), &now);
        for result in results.iter().filter(|result| result.outcome == Outcome::Pass) {
            prop_assert!(result.node.as_ref().map_or(&now.cluster.error, |name| &now.nodes[name].host.error).is_none(), "{result}");
        }
        prop_assert!(!conditions(&Default::default(), Some(&now), &results)[0].is_true());
    }
}
