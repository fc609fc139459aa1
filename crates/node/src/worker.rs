//! What runs pods: containerd, the kubelet, the pod network, kube-proxy and cluster DNS.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use farside_artifacts::{Program, Programs, RUNTIME_PREFIX};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding, PolicyRule, RoleRef, Subject};
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use crate::authority::KUBERNETES_CA;
use crate::launch::{ConfigFile, LaunchSpec};
use crate::network::{DEFAULT_PATH, ip};
use crate::{Component, Host, Mirrors, Pki, Ports, SERVICE_RANGE, flag, output_of, write_private};

pub const PAUSE_IMAGE: &str = "localhost/farside/pause:1";
const POD_RANGE: &str = "10.244.0.0/16";
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const API_PORT: u16 = Ports::STANDARD.api;

/// Every component reaches the API server on this machine's loopback.
pub struct Worker<'a> {
    pub programs: Programs,
    pub state: &'a Path,
    pub host: &'a Host,
}

/// In a user namespace, pods can be given no cgroups.
fn is_rootless() -> bool {
    std::fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.contains("4294967295"))
}

impl Worker<'_> {
    pub fn pod_subnet(number: u8) -> String {
        format!("10.244.{number}.0/24")
    }

    fn pki(&self) -> Pki {
        Pki::at(self.state)
    }

    fn config_file(&self, name: &str, text: impl ToString, live_from: Option<&str>) -> ConfigFile {
        let path = self.state.join("config").join(name);
        ConfigFile { path, text: text.to_string(), live_from: live_from.map(String::from) }
    }

    fn runtime_bin_folder(&self) -> Result<&Path> {
        self.programs.path(Program::Runc)?.parent().context("runc has no folder")
    }

    /// A daemon that starts runc, iptables and the like by name.
    fn daemon(&self, program: Program) -> Result<Command> {
        let mut command = self.programs.command(program)?;
        self.programs.set_library_path(Program::Iptables, &mut command)?;
        command.env("PATH", format!("{}:{DEFAULT_PATH}", self.runtime_bin_folder()?.display()));
        Ok(command)
    }

    /// Routes to the pods of another node.
    pub async fn add_pod_route(subnet: u8, node: Ipv4Addr) -> Result<()> {
        let route = ip(&format!("route replace {} via {node}", Self::pod_subnet(subnet))).await;
        route.map(drop).context("a site's nodes must share one subnet")
    }

    /// Gives this node's pods their subnet, and a way out.
    pub async fn set_up_network(&self, interface: &str, subnet: u8) -> Result<()> {
        // Routed veths, so that Services work with no bridge filtering in the kernel.
        let ipam = json!({"type": "host-local", "dataDir": "/run/cni", "ranges": [[{"subnet": Self::pod_subnet(subnet)}]], "routes": [{"dst": "0.0.0.0/0"}]});
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
        write_private(self.state.join("config/cni/10-pods.conflist"), network.to_string())?;
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1")
            .context("cannot turn on forwarding")?;
        // A Service's address needs some route before iptables sees it, and there may be no default.
        ip(&format!("route replace {SERVICE_RANGE} dev {interface}")).await?;
        let masquerade = |verb| {
            let mut iptables = self.programs.command(Program::Iptables)?;
            iptables.args(["-w", "-t", "nat", verb, "POSTROUTING"]);
            iptables.args(["-s", POD_RANGE, "!", "-d", POD_RANGE, "-j", "MASQUERADE"]);
            anyhow::Ok(output_of(iptables))
        };
        if masquerade("-C")?.await.is_err() {
            masquerade("-A")?.await?;
        }
        Ok(())
    }

    /// Each login is a registry's host, a user and a password.
    pub fn containerd<'l>(&self, logins: impl Iterator<Item = [&'l str; 3]>) -> Result<LaunchSpec> {
        let link = Path::new(RUNTIME_PREFIX).join("lib");
        if let Some(libraries) = self.programs.libraries(Program::Runc)?.pop()
            && link.read_link().ok().as_ref() != Some(&libraries)
        {
            std::fs::create_dir_all(RUNTIME_PREFIX)?;
            let _ = std::fs::remove_file(&link);
            std::os::unix::fs::symlink(libraries, link)?;
        }
        // A JSON string is a TOML string.
        let plugins = json!(self.runtime_bin_folder()?);
        let networks = json!(self.state.join("config/cni"));
        let rootless = is_rootless();
        let mut config = format!(
            r#"version = 2
[plugins."io.containerd.internal.v1.opt"]
path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_cgroup = {rootless}
disable_hugetlb_controller = true
cni = {{ bin_dir = {plugins}, conf_dir = {networks} }}
[plugins."io.containerd.grpc.v1.cri".registry]
config_path = {mirrors}
"#,
            mirrors = json!(Mirrors::folder(self.state))
        );
        let logins = BTreeMap::from_iter(logins.map(|login| (login[0], login)));
        for [host, user, password] in logins.into_values().map(|login| login.map(Value::from)) {
            config +=
                &format!("configs.{host}.auth = {{ username = {user}, password = {password} }}\n");
        }
        let mut containerd = self.daemon(Program::Containerd)?;
        // It reads logins only as it starts. Pods run on through that.
        let file = self.config_file("containerd.toml", config, Some("configs.\""));
        containerd.arg(flag("config", &file.path));
        Ok(LaunchSpec::with_file(containerd, file))
    }

    async fn ctr_images(&self, arguments: &[&std::ffi::OsStr]) -> Result<String> {
        tokio::net::UnixStream::connect(CONTAINERD_SOCKET).await.context("containerd is not up")?;
        let mut ctr = self.programs.command(Program::Ctr)?;
        ctr.args(["-n", "k8s.io", "images"]).args(arguments);
        output_of(ctr).await
    }

    pub async fn image_names(&self) -> Result<Vec<String>> {
        let names = self.ctr_images(&["list".as_ref(), "-q".as_ref()]).await?;
        Ok(names.lines().map(String::from).collect())
    }

    pub async fn load_image(&self, archive: &Path) -> Result<()> {
        self.ctr_images(&["import".as_ref(), archive.as_os_str()]).await.map(drop)
    }

    pub async fn pull_image(&self, name: &str) -> Result<()> {
        let mirrors = flag("hosts-dir", Mirrors::folder(self.state));
        let arguments = ["pull".as_ref(), mirrors.as_ref(), "--".as_ref(), name.as_ref()];
        self.ctr_images(&arguments).await.map(drop)
    }

    pub fn kubelet(&self) -> Result<LaunchSpec> {
        let pki = self.pki();
        let mut config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": false,
            "failSwapOn": false,
            "oomScoreAdj": 0,
            "clusterDNS": [self.host.address],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            // Loaded images cannot be pulled again, and the disk may be shared.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "nodefs.inodesFree": "0%", "imagefs.available": "0%"},
            "tlsCertFile": pki.certificate(Component::Kubelet),
            "tlsPrivateKeyFile": pki.key(Component::Kubelet),
            "authentication": {"x509": {"clientCAFile": pki.ca_file(KUBERNETES_CA)}},
        });
        if is_rootless() {
            config["featureGates"] = json!({"KubeletInUserNamespace": true});
            config["cgroupsPerQOS"] = false.into();
            config["enforceNodeAllocatable"] = json!([]);
        }
        let mut kubelet = self.daemon(Program::Kubelet)?;
        let file = self.config_file("kubelet.json", config, None);
        kubelet.arg(flag("config", &file.path));
        kubelet.arg(flag("kubeconfig", pki.kubeconfig(Component::Kubelet, API_PORT)?));
        kubelet.arg(format!("--node-ip={}", self.host.address));
        kubelet.arg(format!("--hostname-override={}", self.host.name));
        Ok(LaunchSpec::with_file(kubelet, file))
    }

    pub fn proxy(&self) -> Result<LaunchSpec> {
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": self.pki().kubeconfig(Component::Proxy, API_PORT)?},
            "hostnameOverride": self.host.name,
            "mode": "iptables",
            "clusterCIDR": POD_RANGE,
            "oomScoreAdj": 0,
            // Zeros leave the machine's own limits alone.
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        let mut proxy = self.daemon(Program::KubeProxy)?;
        let file = self.config_file("kube-proxy.json", config, None);
        proxy.arg(flag("config", &file.path));
        Ok(LaunchSpec::with_file(proxy, file))
    }

    /// DNS runs beside the kubelet, not in a pod, so it needs no image and is up with the node.
    pub fn dns(&self) -> Result<LaunchSpec> {
        let kubeconfig = json!(self.pki().kubeconfig(Component::Dns, API_PORT)?);
        let address = self.host.address;
        let mut corefile = format!(
            "cluster.local:53 {{\n  bind {address}\n  errors\n  reload\n  kubernetes cluster.local {{\n    kubeconfig {kubeconfig} local\n  }}\n}}\n"
        );
        let resolv_conf = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        if resolv_conf.lines().any(|line| line.starts_with("nameserver")) {
            corefile += &format!(
                ".:53 {{\n  bind {address}\n  cache 30\n  forward . /etc/resolv.conf\n}}\n"
            );
        }
        let mut dns = self.programs.command(Program::CoreDns)?;
        let file = self.config_file("Corefile", corefile, Some(".:53 {"));
        dns.arg("-conf").arg(&file.path);
        Ok(LaunchSpec::with_file(dns, file))
    }

    /// The permissions that DNS needs in the cluster.
    pub fn dns_rbac() -> (ClusterRole, ClusterRoleBinding) {
        let api_group = String::from("rbac.authorization.k8s.io");
        let name = String::from(Component::DNS_USER);
        let metadata = ObjectMeta { name: Some(name.clone()), ..Default::default() };
        let read = |group: &str, resources: &[&str]| PolicyRule {
            api_groups: Some(vec![group.into()]),
            resources: Some(resources.iter().map(ToString::to_string).collect()),
            verbs: vec!["list".into(), "watch".into()],
            ..Default::default()
        };
        let rules = Some(vec![
            read("", &["services", "endpoints", "namespaces"]),
            read("discovery.k8s.io", &["endpointslices"]),
        ]);
        let role = ClusterRole { metadata: metadata.clone(), rules, aggregation_rule: None };
        let user = Subject {
            api_group: Some(api_group.clone()),
            kind: "User".into(),
            name: name.clone(),
            namespace: None,
        };
        let role_ref = RoleRef { api_group, kind: "ClusterRole".into(), name };
        (role, ClusterRoleBinding { metadata, role_ref, subjects: Some(vec![user]) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dns_gets_the_same_objects_as_in_the_first_release() {
        let (role, binding) = Worker::dns_rbac();
        let group = "rbac.authorization.k8s.io";
        let name = "farside:dns";
        let rule = |group, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
        let expected = json!([{
            "apiVersion": format!("{group}/v1"), "kind": "ClusterRole", "metadata": {"name": name},
            "rules": [rule("", &["services", "endpoints", "namespaces"]), rule("discovery.k8s.io", &["endpointslices"])],
        }, {
            "apiVersion": format!("{group}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": name},
            "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": name},
            "subjects": [{"apiGroup": group, "kind": "User", "name": name}],
        }]);
        assert_eq!(json!([role, binding]), expected);
    }
}
