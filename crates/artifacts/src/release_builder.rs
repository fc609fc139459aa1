//! Assembling a Release from the pinned programs, an agent, the operator and the user's files, and
//! checking one that is read back.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use farside_api::release::{
    CloudProvider, File, Manifests, OperatingSystem, OsDriver, Part, ReleaseSpec,
};
use farside_api::{Digest, Object, ObjectRef, is_dns_label, kinds};
use farside_manifest::{parse_as, parse_document, read_inputs};
use serde::Deserialize;
use serde_json::json;

use crate::{Blobs, Mirrors, Program, Programs};

/// Stores each file in `blobs`, and lists it in `spec`.
pub struct ReleaseBuilder {
    blobs: Blobs,
    pub spec: ReleaseSpec,
}

/// Its two paths are relative to the folder that it is in.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CloudProviderFile {
    name: String,
    keys: Vec<String>,
    check: PathBuf,
    manifests: PathBuf,
}

impl ReleaseBuilder {
    pub fn new(blobs: Blobs) -> Result<Self> {
        let empty = Part { version: String::new(), files: Vec::new() };
        let spec = json!({"agent": empty, "etcd": empty, "kubernetes": empty, "runtime": empty});
        Ok(Self { blobs, spec: serde_json::from_value(spec)? })
    }

    fn store_file(&self, name: &str, path: &Path) -> Result<File> {
        let added = self.blobs.add(path);
        let (digest, size) = added.with_context(|| format!("cannot add {}", path.display()))?;
        Ok(File { name: name.into(), digest, size })
    }

    fn store_bytes(&self, name: &str, content: &[u8]) -> Result<File> {
        let digest = Digest::sha256(content);
        self.blobs.put(&digest, content)?;
        Ok(File { name: name.into(), digest, size: content.len() as u64 })
    }

    fn store_manifests(&self, path: &Path) -> Result<File> {
        ensure!(!read_inputs(&[path.to_owned()])?.is_empty(), "{} holds no object", path.display());
        self.store_file(&path.file_name().unwrap_or_default().to_string_lossy(), path)
    }

    fn store_job(&self, path: &Path) -> Result<File> {
        let file = self.store_manifests(path)?;
        let documents = read_inputs(&[path.to_owned()])?;
        let is_job = matches!(&documents[..], [only] if ObjectRef::from_manifest(&only.value).kind.name == "Job");
        ensure!(is_job, "{} must hold one Job", path.display());
        Ok(file)
    }

    pub fn add_manifests(&mut self, stage: u32, path: &Path) -> Result<()> {
        self.spec.manifests.push(Manifests { stage, file: self.store_manifests(path)? });
        Ok(())
    }

    pub fn add_image(&mut self, name: &str, archive: &Path) -> Result<()> {
        self.spec.images.push(self.store_file(name, archive)?);
        Ok(())
    }

    pub fn add_bootstrap_file(&mut self, on_node: &str, path: &Path) -> Result<()> {
        let is_absolute = on_node.starts_with('/');
        ensure!(is_absolute, "--bootstrap: {on_node} must be a whole path on the node");
        std::fs::read_to_string(path)
            .with_context(|| format!("{} must be text", path.display()))?;
        self.spec.bootstrap.push(self.store_file(on_node, path)?);
        Ok(())
    }

    pub fn add_cloud_provider(&mut self, path: &Path) -> Result<()> {
        let read = || parse_as(&std::fs::read(path)?)?.context("it is empty");
        let CloudProviderFile { name, keys, check, manifests } =
            read().with_context(|| path.display().to_string())?;
        let folder = path.parent().unwrap_or(path);
        let check = self.store_job(&folder.join(check))?;
        let manifests = self.store_manifests(&folder.join(manifests))?;
        self.spec.cloud_providers.push(CloudProvider { name, keys, check, manifests });
        Ok(())
    }

    pub fn set_storage(&mut self, settings: &[PathBuf], migrations: &[PathBuf]) -> Result<()> {
        self.spec.storage =
            settings.iter().map(|path| self.store_manifests(path)).collect::<Result<_>>()?;
        self.spec.migrations =
            migrations.iter().map(|path| self.store_job(path)).collect::<Result<_>>()?;
        let names: BTreeSet<_> = self.spec.migrations.iter().map(|job| &job.name).collect();
        ensure!(
            names.len() == migrations.len(),
            "two migrations have one file name, by which each is known; rename one"
        );
        Ok(())
    }

    pub fn add_ongoing_manifests(&mut self, path: &Path) -> Result<()> {
        self.spec.ongoing.push(self.store_manifests(path)?);
        Ok(())
    }

    /// `image` is a driver's name, and the file that it installs.
    pub fn set_os(&mut self, version: String, image: Option<(String, PathBuf)>) -> Result<()> {
        let mut os = OperatingSystem { version, driver: None, files: Vec::new() };
        if let Some((driver, path)) = image {
            let driver = OsDriver::deserialize(json!(driver)).ok();
            os.driver = Some(driver.context("--os: the driver must be slots, bootc or rauc")?);
            os.files.push(self.store_file("os", &path)?);
        }
        self.spec.os = Some(os);
        Ok(())
    }

    /// Fetches and adds etcd, Kubernetes and the runtime, in the given minor versions. Returns them,
    /// with the programs that the Release's own images are built from.
    pub async fn add_programs(
        &mut self,
        kubernetes: Option<&str>,
        etcd: Option<&str>,
    ) -> Result<Programs> {
        use Program::*;
        let wanted =
            [&[Etcd, Busybox][..], &Program::KUBERNETES, &Program::RUNTIME, &[Helm, Kustomize]];
        let minors = [(ApiServer, kubernetes), (Kubelet, kubernetes), (Etcd, etcd)].into_iter();
        let minors: Vec<_> =
            minors.filter_map(|(program, minor)| Some((program, minor?))).collect();
        let programs = Programs::get_with(&Mirrors::from_env()?, &wanted.concat(), &minors).await?;
        self.spec.etcd = self.store_part(&programs, &[Etcd])?;
        self.spec.kubernetes = self.store_part(&programs, &Program::KUBERNETES)?;
        self.spec.runtime = self.store_part(&programs, &Program::RUNTIME)?;
        Ok(programs)
    }

    fn store_part(&self, programs: &Programs, members: &[Program]) -> Result<Part> {
        let mut paths = BTreeMap::new();
        for program in members {
            paths.extend(programs.files(*program)?);
        }
        let files = paths.iter().map(|(name, path)| self.store_file(name, path));
        let version = programs.version(members[0])?.unwrap_or_else(|| "unknown".into());
        Ok(Part { version, files: files.collect::<Result<_>>()? })
    }

    pub fn set_agent(&mut self, version: String, binary: &Path) -> Result<()> {
        let files = vec![self.store_file(ReleaseSpec::AGENT_FILE, binary)?];
        self.spec.agent = Part { version, files };
        Ok(())
    }

    /// Puts an image of Farside's own ahead of those that are there.
    pub fn prepend_image(&mut self, name: &str, archive: &[u8]) -> Result<()> {
        self.spec.images.insert(0, self.store_bytes(name, archive)?);
        Ok(())
    }

    /// They go first in the first stage, and so ahead of all the user's.
    pub fn set_operator_manifests(&mut self, manifests: &str) -> Result<()> {
        let file = self.store_bytes("farside-operator.yaml", manifests.as_bytes())?;
        self.spec.manifests.insert(0, Manifests { stage: 0, file });
        Ok(())
    }
}

/// Reads a `release.yaml`, and refuses one that this version could not sign or push as it is.
pub fn parse_release(yaml: &[u8]) -> Result<Object> {
    let document = parse_document(yaml)?;
    ensure!(document.is_object(), "it holds no Release; run `farside release build`");
    let release = Object::from_value(document)?;
    let is_named = release.name().split('.').all(is_dns_label);
    ensure!(is_named, "metadata.name is missing, or is not a valid name");
    let kind = release.gvk();
    let version = &kind.api_version;
    ensure!(kind.is(&kinds::RELEASE), "it is not a Release of {}", kinds::RELEASE.api_version);
    ensure!(
        kind == kinds::RELEASE,
        "it is of {version}, so a later Farside wrote it; open it with that one"
    );
    let (spec, unknown) = release.spec_and_unknown_fields::<ReleaseSpec>()?;
    ensure!(
        unknown.is_empty(),
        "a Release has no {}; remove that, or if a later Farside wrote it, open it with that one",
        unknown.join(", ")
    );
    ensure!(spec.agent_file().is_some(), "spec.agent lacks {}", ReleaseSpec::AGENT_FILE);
    ensure!(
        spec.os.is_none_or(|os| os.files.len() == usize::from(os.driver.is_some())),
        "spec.os must have a driver and one file, or neither"
    );
    Ok(release)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_is_one_job_with_a_name_of_its_own() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.yaml");
        let mut builder = ReleaseBuilder::new(Blobs::at(&folder.path().join("blobs"))).unwrap();
        for (kind, count, words) in [("Pod", 1, "one Job"), ("Job", 2, "one file name")] {
            std::fs::write(&path, format!("apiVersion: v1\nkind: {kind}\nmetadata: {{name: a}}"))
                .unwrap();
            let error = builder.set_storage(&[], &vec![path.clone(); count]).unwrap_err();
            assert!(error.to_string().contains(words), "{error}");
        }
    }
}
