//! What a Product asks of a cluster.

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One of Farside's probes, or a custom CEL expression.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Check {
    /// What statuses and `discovery.skip` call it; by default its probe's name.
    pub name: Option<String>,
    /// The probe.
    pub probe: Option<Probe>,
    /// A CEL expression that must be true. Give either this or `probe`.
    pub expression: Option<String>,
    /// Where it runs. With any scope but Cluster, an expression runs once for each node, as `node`.
    pub scope: Option<CheckScope>,
    /// The outcome when it does not pass; by default the probe's severity, or WARN.
    pub severity: Option<Severity>,
    /// CEL that says whether it applies to an instance.
    pub when: Option<String>,
    /// The probe's threshold: a count, a quantity, a version, or CEL that gives one.
    pub minimum: Option<IntOrString>,
    /// CEL that gives the name, or the names, that the probe looks for.
    pub names: Option<String>,
    /// For Cni: a variable that the data plane's values must set where the CNI is Calico.
    pub variable: Option<String>,
    /// For an expression: CEL that gives what was found.
    pub found: Option<String>,
    /// For an expression: what is needed, in words.
    pub needs: Option<String>,
    /// How to fix a failure.
    pub remedy: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Probe {
    CertManager,
    ClusterIssuer,
    Cni,
    SriovPlugin,
    SriovConfig,
    Multus,
    NetworkAttachments,
    ScalableFunctionConfig,
    DpuTaint,
    Doca,
    ScalableFunctions,
    VirtualFunctions,
    Vfio,
    Cpu,
    Memory,
    Hugepages,
    OpenVswitch,
    HostRouting,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CheckScope {
    Cluster,
    Nodes,
    DataPlane,
    Dpus,
    Hosts,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum Severity {
    Warn,
    Fail,
}

impl Check {
    pub fn name(&self) -> String {
        self.name.clone().or(self.probe.map(|probe| format!("{probe:?}"))).unwrap_or_default()
    }
}
