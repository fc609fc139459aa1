//! Git and chart repositories on loopback, for a sandbox's hub to fetch from.
//!
//! They are plain folders: `origin/git/<name>` is a bare repository, and `origin/charts/<name>`
//! holds an index and its charts. This file writes them, and the daemon serves them.

mod server;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use farside_api::{ObjectRef, kinds, sha256_hex};
use farside_artifacts::{Program, Programs};
use farside_manifest::{Tree, parse_document, to_yaml};
use farside_node::write_private;
use k8s_openapi::ByteString;
use k8s_openapi::api::apps::v1::{Deployment, DeploymentSpec};
use k8s_openapi::api::core::v1::{self as core, ConfigMap, Service, Volume, VolumeMount};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use serde_json::{Value, json};
pub(crate) use server::serve;

use crate::layout::PortBlock;
use crate::{BUSYBOX_IMAGE, Layout};

/// A file in a repository's folder that holds the Authorization header which it requires.
const AUTHORIZATION: &str = "authorization";
const AUTHORITY: &str = "origin-ca";

pub struct Origin {
    folder: PathBuf,
    programs: Programs,
    ports: PortBlock,
}

impl Origin {
    pub fn from_layout(layout: &Layout) -> Result<Self> {
        let config = layout.config()?;
        Ok(Self { folder: layout.origin(), ports: config.ports()?, programs: config.programs })
    }

    /// The address of `git/<name>` or `charts/<name>`.
    pub fn url(&self, repository: &str) -> String {
        format!("http://127.0.0.1:{}/{repository}", self.ports.origin())
    }

    /// The same over TLS, and the certificate of the private CA that signed it.
    pub fn secure_url(&self, repository: &str) -> Result<(String, String)> {
        let authority = std::fs::read_to_string(self.folder.join(format!("pki/{AUTHORITY}.crt")))?;
        Ok((format!("https://127.0.0.1:{}/{repository}", self.ports.origin_tls()), authority))
    }

    /// Makes a repository refuse requests that lack this Authorization header.
    pub fn protect(&self, repository: &str, authorization: &str) -> Result<()> {
        write_private(self.folder.join(repository).join(AUTHORIZATION), authorization).map(drop)
    }

    /// Commits exactly `files` to a branch, and returns the commit's id.
    pub fn commit(&self, repository: &str, branch: &str, files: &Tree) -> Result<String> {
        std::fs::create_dir_all(self.folder.join(repository))?;
        let init = ["init", "--quiet", "--bare", "--template=", "--initial-branch=main"];
        self.git(repository, &init, b"")?;
        let branch = format!("refs/heads/{branch}");
        let now = jiff::Timestamp::now().as_second();
        let mut script =
            format!("commit {branch}\ncommitter Farside <> {now} +0000\ndata 6\nUpdate\n")
                .into_bytes();
        if let Ok(parent) = self.git(repository, &["rev-parse", "--verify", &branch], b"") {
            writeln!(script, "from {parent}")?;
        }
        writeln!(script, "deleteall")?;
        for (path, content) in files.under("") {
            writeln!(script, "M 644 inline {}\ndata {}", json!(path), content.len())?;
            script.extend(content);
        }
        self.git(repository, &["fast-import", "--quiet"], &script)?;
        self.git(repository, &["rev-parse", "--verify", &branch], b"")
    }

    /// Makes an annotated tag.
    pub fn tag(&self, repository: &str, tag: &str, commit: &str) -> Result<()> {
        let script = format!("tag {tag}\nfrom {commit}\ntagger Farside <> 0 +0000\ndata 0\n");
        self.git(repository, &["fast-import", "--quiet"], script.as_bytes()).map(drop)
    }

    fn git(&self, repository: &str, arguments: &[&str], input: &[u8]) -> Result<String> {
        let mut git =
            git(&self.programs, &self.folder.join(repository))?.args(arguments).spawn()?;
        git.stdin.take().context("no pipe")?.write_all(input)?;
        let output = git.wait_with_output()?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "git {}: {stderr}", arguments[0]);
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    /// A site cannot reach the origin. This gives a ConfigMap, a Deployment and a Service that serve
    /// one of its chart repositories there, and their address.
    pub fn as_pod(&self, repository: &str, namespace: &str) -> Result<(String, Vec<Value>)> {
        let name = repository.replace('/', "-");
        let metadata = || ObjectRef::new(kinds::SERVICE, namespace, &name).metadata();
        let labels = || Some([("app".into(), name.clone())].into());
        let files = Tree::read_folder(&self.folder.join(repository))?;
        let data = files.under("").map(|(path, content)| (path.into(), ByteString(content.into())));
        let binary_data = Some(data.collect());
        let config_map = ConfigMap { metadata: metadata(), binary_data, ..Default::default() };

        let selector = LabelSelector { match_labels: labels(), match_expressions: None };
        let pod_metadata = Some(ObjectMeta { labels: labels(), ..Default::default() });
        let template = core::PodTemplateSpec { metadata: pod_metadata, spec: Some(httpd(&name)) };
        let spec = Some(DeploymentSpec { selector, template, ..Default::default() });
        let deployment = Deployment { metadata: metadata(), spec, status: None };

        let target_port = Some(IntOrString::Int(8080));
        let ports = Some(vec![core::ServicePort { port: 80, target_port, ..Default::default() }]);
        let spec = Some(core::ServiceSpec { selector: labels(), ports, ..Default::default() });
        let service = Service { metadata: metadata(), spec, status: None };
        let manifests = vec![json!(config_map), json!(deployment), json!(service)];
        Ok((format!("http://{name}.{namespace}.svc.cluster.local"), manifests))
    }

    /// Adds a chart, given as the files of its folder, to a repository's index.
    pub fn publish_chart(&self, repository: &str, chart: &Tree) -> Result<()> {
        let mut entry =
            parse_document(chart.get("Chart.yaml").context("the chart has no Chart.yaml")?)?;
        let field = |key: &str| {
            let value = entry[key].as_str().map(String::from);
            value.with_context(|| format!("Chart.yaml has no {key}"))
        };
        let name = field("name")?;
        let version = field("version")?;
        let mut package = Tree::default();
        for (path, content) in chart.under("") {
            package.insert(&format!("{name}/{path}"), content)?;
        }
        let folder = self.folder.join(repository);
        let file = format!("{name}-{version}.tgz");
        let package = package.pack()?;
        entry["digest"] = sha256_hex(&package).into();
        entry["urls"] = json!([file]);
        write_private(folder.join(file), package)?;

        let index = folder.join("index.yaml");
        let mut listed =
            parse_document(&std::fs::read(&index).unwrap_or_else(|_| b"apiVersion: v1".into()))?;
        let mut versions = listed["entries"][&name].as_array().cloned().unwrap_or_default();
        versions.retain(|other| other["version"] != version);
        versions.push(entry);
        listed["entries"][&name] = versions.into();
        write_private(index, to_yaml(&listed)?).map(drop)
    }
}

/// A pod that serves the files of a ConfigMap on port 8080.
fn httpd(config_map: &str) -> core::PodSpec {
    let source = core::ConfigMapVolumeSource { name: config_map.into(), ..Default::default() };
    let volume = Volume { name: "files".into(), config_map: Some(source), ..Default::default() };
    let mount =
        VolumeMount { name: "files".into(), mount_path: "/www".into(), ..Default::default() };
    let tcp_socket = Some(core::TCPSocketAction { port: IntOrString::Int(8080), host: None });
    let probe = core::Probe { tcp_socket, period_seconds: Some(1), ..Default::default() };
    let container = core::Container {
        name: "main".into(),
        image: Some(BUSYBOX_IMAGE.into()),
        command: Some(["httpd", "-f", "-p", "8080", "-h", "/www"].map(String::from).into()),
        readiness_probe: Some(probe),
        volume_mounts: Some(vec![mount]),
        ..Default::default()
    };
    core::PodSpec {
        termination_grace_period_seconds: Some(0),
        containers: vec![container],
        volumes: Some(vec![volume]),
        ..Default::default()
    }
}

/// git, in a bare repository, with none of the machine's settings.
fn git(programs: &Programs, repository: &Path) -> Result<Command> {
    let mut git = programs.command(Program::Git)?;
    git.env("PATH", programs.path(Program::Git)?.parent().context("git has no folder")?);
    git.env("GIT_CONFIG_NOSYSTEM", "1").env("GIT_DIR", repository);
    git.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    Ok(git)
}
