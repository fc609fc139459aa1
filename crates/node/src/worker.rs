//! What runs pods: containerd, the kubelet, the scheduler, kube-proxy and cluster DNS.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_artifacts::{Program, Programs, RUNTIME_PREFIX, busybox_image};
use farside_cluster::Cluster;
use serde_json::json;

use crate::control_plane::flag;
use crate::{Authority, Identity, Ports, Supervisor, until, write_private};

const POD_RANGE: &str = "10.244.0.0/16";
const PAUSE_IMAGE: &str = "localhost/farside/pause:1";
const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";
const API_PORT: u16 = Ports::STANDARD.api;

/// What the machine lets the node do to its pods.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Confinement {
    Cgroups,
    /// In a user namespace, where pods get no resource limits.
    Rootless,
}

pub struct Worker<'a> {
    pub programs: &'a Programs,
    pub state: &'a Path,
    pub name: &'a str,
    pub address: Ipv4Addr,
    pub confinement: Confinement,
    /// OCI archives to load, besides the pause image.
    pub images: Vec<Vec<u8>>,
}

impl Worker<'_> {
    /// Starts containerd and loads the images. This needs no API server.
    pub async fn start_runtime(&self, supervisor: &mut Supervisor) -> Result<()> {
        let mut containerd = self.programs.command(Program::Containerd)?;
        containerd.env("PATH", self.link_helpers()?).arg(flag("config", self.containerd_config()?));
        supervisor.keep("containerd", containerd)?;
        until(|| async { tokio::net::UnixStream::connect(CONTAINERD_SOCKET).await.ok() }).await;

        let pause =
            busybox_image(PAUSE_IMAGE, &std::fs::read(self.programs.path(Program::Busybox)?)?)?;
        for image in self.images.iter().chain([&pause]) {
            let archive = write_private(self.state.join("image.tar"), image)?;
            let mut import = tokio::process::Command::from(self.programs.command(Program::Ctr)?);
            let output =
                import.args(["-n", "k8s.io", "images", "import"]).arg(&archive).output().await?;
            ensure!(
                output.status.success(),
                "cannot load an image: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            std::fs::remove_file(archive)?;
        }
        Ok(())
    }

    /// Joins the cluster whose API server runs on this machine.
    pub async fn join(&self, supervisor: &mut Supervisor, cluster: &Cluster) -> Result<()> {
        let authority = Authority::of_cluster(self.state)?;
        let kubeconfig =
            authority.component("scheduler", API_PORT, Identity::user("system:kube-scheduler"))?;
        let mut scheduler = self.programs.command(Program::Scheduler)?;
        scheduler
            .args(["--leader-elect=false", "--secure-port=0"])
            .arg(flag("kubeconfig", kubeconfig));
        supervisor.keep("kube-scheduler", scheduler)?;

        let helpers = self.link_helpers()?;
        for (program, flags) in [
            (Program::Kubelet, self.kubelet(&authority)?),
            (Program::KubeProxy, self.proxy(&authority)?),
        ] {
            let mut command = self.programs.command(program)?;
            self.programs.lend_libraries(Program::Iptables, &mut command)?;
            command.env("PATH", &helpers).args(flags);
            supervisor.keep(program.name(), command)?;
        }
        supervisor.keep("coredns", self.dns(&authority, cluster).await?)
    }

    fn config(&self, file: &str, content: impl ToString) -> Result<PathBuf> {
        write_private(self.state.join("config").join(file), content.to_string())
    }

    /// A PATH that has the programs which the daemons start by name.
    fn link_helpers(&self) -> Result<String> {
        let [folder, libraries] = ["bin", "lib"].map(|name| Path::new(RUNTIME_PREFIX).join(name));
        std::fs::create_dir_all(&folder)?;
        if let Some(packaged) = self.programs.libraries(Program::Runc)?.pop()
            && !libraries.is_symlink()
        {
            std::os::unix::fs::symlink(packaged, libraries)?;
        }
        let iptables =
            ["iptables", "iptables-save", "iptables-restore"].map(|name| (name, Program::Iptables));
        let runtime =
            [Program::Runc, Program::ContainerdShim].map(|program| (program.name(), program));
        for (name, program) in iptables.into_iter().chain(runtime) {
            if !folder.join(name).is_symlink() {
                std::os::unix::fs::symlink(self.programs.path(program)?, folder.join(name))?;
            }
        }
        Ok(format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", folder.display()))
    }

    fn containerd_config(&self) -> Result<PathBuf> {
        // Routed veths, so that Services work with no bridge filtering in the kernel.
        let ipam = json!({"type": "host-local", "dataDir": "/run/cni", "ranges": [[{"subnet": "10.244.1.0/24"}]], "routes": [{"dst": "0.0.0.0/0"}]});
        let network = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]});
        self.config("cni/10-pods.conflist", network)?;
        let plugins = self
            .programs
            .path(Program::CniPlugins)?
            .parent()
            .context("CNI plugins have no folder")?;
        // A JSON string is a TOML string.
        let (plugins, networks) = (json!(plugins), json!(self.state.join("config/cni")));
        let rootless = self.confinement == Confinement::Rootless;
        let config = format!(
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
"#
        );
        self.config("containerd.toml", config)
    }

    fn kubelet(&self, authority: &Authority) -> Result<Vec<std::ffi::OsString>> {
        let user = format!("system:node:{}", self.name);
        let identity = Identity { user: &user, group: Some("system:nodes") };
        let serving = authority.issue(
            "kubelet",
            identity,
            vec![self.name.into(), self.address.to_string()],
        )?;
        let mut config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
            "cgroupDriver": "cgroupfs",
            "failCgroupV1": false,
            "failSwapOn": false,
            "oomScoreAdj": 0,
            "clusterDNS": [self.address],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "volumePluginDir": "/var/lib/kubelet/volumeplugins",
            // Loaded images cannot be pulled again, and the disk may be shared.
            "imageGCHighThresholdPercent": 100,
            "evictionHard": {"memory.available": "0%", "nodefs.available": "0%", "nodefs.inodesFree": "0%", "imagefs.available": "0%"},
            "tlsCertFile": serving.certificate,
            "tlsPrivateKeyFile": serving.key,
            "authentication": {"x509": {"clientCAFile": authority.certificate_file()}},
        });
        if self.confinement == Confinement::Rootless {
            config["featureGates"] = json!({"KubeletInUserNamespace": true});
            config["cgroupsPerQOS"] = false.into();
            config["enforceNodeAllocatable"] = json!([]);
        }
        Ok(vec![
            flag("config", self.config("kubelet.json", config)?),
            flag("kubeconfig", authority.component("kubelet", API_PORT, identity)?),
            format!("--node-ip={}", self.address).into(),
        ])
    }

    fn proxy(&self, authority: &Authority) -> Result<Vec<std::ffi::OsString>> {
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": authority.component("proxy", API_PORT, Identity::user("system:kube-proxy"))?},
            "mode": "iptables",
            "clusterCIDR": POD_RANGE,
            "oomScoreAdj": 0,
            // Zeros leave the machine's own limits alone.
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        Ok(vec![flag("config", self.config("kube-proxy.json", config)?)])
    }

    /// DNS runs beside the kubelet, not in a pod, so it needs no image and is up with the node.
    async fn dns(&self, authority: &Authority, cluster: &Cluster) -> Result<std::process::Command> {
        let (rbac, name) = ("rbac.authorization.k8s.io", "farside:dns");
        let reads = |group, resources: &[&str]| json!({"apiGroups": [group], "resources": resources, "verbs": ["list", "watch"]});
        let role = json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRole", "metadata": {"name": name},
            "rules": [reads("", &["services", "endpoints", "namespaces"]), reads("discovery.k8s.io", &["endpointslices"])],
        });
        let binding = json!({
            "apiVersion": format!("{rbac}/v1"), "kind": "ClusterRoleBinding", "metadata": {"name": name},
            "roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": name},
            "subjects": [{"apiGroup": rbac, "kind": "User", "name": name}],
        });
        for manifest in [role, binding] {
            cluster.apply("farside", &manifest).await?;
        }
        let kubeconfig = json!(authority.component("dns", API_PORT, Identity::user(name))?);
        let corefile = format!(
            "cluster.local:53 {{\n  bind {}\n  errors\n  kubernetes cluster.local {{\n    kubeconfig {kubeconfig} local\n  }}\n}}\n",
            self.address
        );
        let mut dns = self.programs.command(Program::CoreDns)?;
        dns.arg("-conf").arg(self.config("Corefile", corefile)?);
        Ok(dns)
    }
}
