//! Putting a chart together: from an archive or from Git, with its dependencies and values files.

use std::sync::atomic::{AtomicUsize, Ordering};

use farside_api::flux::{ChartSpec, HelmRepositorySpec, Reason};
use farside_api::{Error, Result, kinds, permanent};
use farside_fetch::ignore::IgnorePatterns;
use farside_manifest::{Tree, clean_path, merge_values, parse_rendered, to_flow_yaml};
use futures::future::BoxFuture;
use serde_json::{Value, json};

use super::package::MAX_NESTING;
use super::{chart_repository, select_version};
use crate::error::{ReconcileResult, fetch_error, retryable};
use crate::release::Context;

const MAX_DEPENDENCIES: usize = 200;

/// A chart's files, with Chart.yaml at the root.
pub(super) struct ChartFiles(Tree);

#[derive(Clone)]
pub(super) struct ChartMetadata {
    pub name: String,
    pub version: String,
}

/// As in Helm, a later document is laid over an earlier one.
fn parse_map(text: &[u8], name: &str) -> Result<Value> {
    let mut merged = json!({});
    for document in parse_rendered(text).map_err(|error| permanent!("{name}: {error}"))? {
        if !document.is_object() {
            return Err(permanent!("{name} must hold a map"));
        }
        merge_values(&mut merged, document);
    }
    Ok(merged)
}

/// YAML reads a version such as 1.0 as a number.
fn text(value: &Value) -> String {
    match value {
        Value::Number(number) => number.to_string(),
        other => other.as_str().unwrap_or_default().into(),
    }
}

impl ChartFiles {
    pub fn unpack(archive: &[u8]) -> Result<Self> {
        Self::from_package(&Tree::unpack(archive).map_err(Error::permanent)?)
    }

    /// The chart in a package's one folder, or at its root.
    pub fn from_package(files: &Tree) -> Result<Self> {
        let mut folders = files.under("").filter_map(|(path, _)| path.strip_suffix("/Chart.yaml"));
        let folder = folders
            .find(|folder| !folder.contains('/'))
            .filter(|_| files.get("Chart.yaml").is_none());
        Self::from_folder(files, folder.unwrap_or_default(), &IgnorePatterns::default())
    }

    /// The chart at a path of a repository: a folder, less what its .helmignore names, or a package.
    pub fn from_repository(files: &Tree, path: &str) -> Result<Self> {
        if let Some(archive) = files.get(path) {
            return Self::unpack(archive);
        }
        let mut patterns = IgnorePatterns::default();
        let list = files.get(format!("{path}/.helmignore").trim_start_matches('/'));
        let list = String::from_utf8_lossy(list.unwrap_or_default());
        patterns.add("", &format!("/templates/.*\n{list}"));
        Self::from_folder(files, path, &patterns)
            .map_err(|cause| permanent!("the folder {path:?}: {cause}"))
    }

    fn from_folder(files: &Tree, folder: &str, patterns: &IgnorePatterns) -> Result<Self> {
        let mut chart = Self(Tree::default());
        for (path, content) in files.under(folder) {
            let path = path[folder.len()..].trim_start_matches('/');
            if !patterns.is_ignored(path) {
                chart.add(path, content)?;
            }
        }
        chart.metadata().map(|_| chart)
    }

    fn add(&mut self, path: &str, content: impl Into<Vec<u8>>) -> Result<()> {
        self.0.insert(path, content).map_err(Error::permanent)
    }

    fn read(&self, name: &str) -> Result<Option<Value>> {
        self.0.get(name).map(|text| parse_map(text, name)).transpose()
    }

    pub fn metadata(&self) -> Result<ChartMetadata> {
        let chart = self.read("Chart.yaml")?.ok_or_else(|| permanent!("it has no Chart.yaml"))?;
        let [name, version] = ["name", "version"].map(|field| text(&chart[field]));
        if name.is_empty() || name.contains('/') || version.is_empty() {
            return Err(permanent!("its Chart.yaml needs a name and a version"));
        }
        Ok(ChartMetadata { name, version })
    }

    /// Otherwise the installed chart would never be the wanted one, and be upgraded for ever.
    pub fn check_identity(self, name: &str, version: &str) -> Result<Self> {
        let found = self.metadata()?;
        if found.name != name || found.version != version {
            let ChartMetadata { name, version } = found;
            return Err(permanent!("its Chart.yaml says {name} {version}; correct the index"));
        }
        Ok(self)
    }

    /// `valuesFiles` lie in the `git` repository if there is one, and otherwise in the chart.
    pub fn merge_values_files(&mut self, spec: &ChartSpec, git: Option<&Tree>) -> Result<()> {
        let mut merged = None;
        for path in &spec.values_files {
            match clean_path("", path).and_then(|path| git.unwrap_or(&self.0).get(&path)) {
                Some(text) => merge_values(merged.get_or_insert(json!({})), parse_map(text, path)?),
                None if spec.ignore_missing_values_files => {}
                None => {
                    return Err(permanent!(
                        "it has no values file {path}; correct valuesFiles, or set ignoreMissingValuesFiles"
                    ));
                }
            }
        }
        merged.map_or(Ok(()), |merged| self.add("values.yaml", to_flow_yaml(&merged)))
    }

    /// The files of a package with this version.
    pub fn into_versioned_tree(mut self, version: &str) -> Result<Tree> {
        let chart = self.metadata()?;
        if let Some(mut fields) = self.read("Chart.yaml")?.filter(|_| chart.version != version) {
            fields["version"] = version.into();
            self.add("Chart.yaml", to_flow_yaml(&fields))?;
        }
        let mut package = Tree::default();
        package.insert_tree(&chart.name, &self.0).map_err(Error::permanent)?;
        Ok(package)
    }

    /// What it depends on and does not hold. A lock file has the last word on versions.
    fn missing_dependencies(&self) -> Result<Vec<Value>> {
        let mut listed = Vec::new();
        for name in ["Chart.lock", "requirements.lock", "requirements.yaml", "Chart.yaml"] {
            if listed.is_empty() {
                let file = self.read(name)?.unwrap_or_default();
                listed = file["dependencies"].as_array().cloned().unwrap_or_default();
            }
        }
        let mut vendored = Vec::new();
        for (path, content) in self.0.under("charts") {
            match path.split('/').collect::<Vec<_>>()[..] {
                [_, _, "Chart.yaml"] => vendored.push(text(&parse_map(content, path)?["name"])),
                [_, file] if file.ends_with(".tgz") => {
                    vendored.push(Self::unpack(content)?.metadata()?.name)
                }
                _ => {}
            }
        }
        listed.retain(|dependency| !vendored.contains(&text(&dependency["name"])));
        Ok(listed)
    }
}

/// The chart at `path` in a Git repository of `namespace`, as `helm dependency build` would leave it.
pub(super) fn with_dependencies<'a>(
    ctx: &'a Context<'_>,
    namespace: &'a str,
    files: &'a Tree,
    path: &'a str,
    depth: usize,
    count: &'a AtomicUsize,
) -> BoxFuture<'a, ReconcileResult<ChartFiles>> {
    Box::pin(async move {
        let failed = |error: Error| retryable(Reason::ArtifactFailed, error);
        let mut chart = ChartFiles::from_repository(files, path).map_err(failed)?;
        for dependency in chart.missing_dependencies().map_err(failed)? {
            let [name, wanted, url] =
                ["name", "version", "repository"].map(|field| text(&dependency[field]));
            if count.fetch_add(1, Ordering::Relaxed) >= MAX_DEPENDENCIES {
                let error = permanent!("it has more than {MAX_DEPENDENCIES} dependencies in all");
                return Err(failed(error));
            }
            let get = async {
                let Some(relative) = url.strip_prefix("file://") else {
                    let spec = repository_spec(ctx, namespace, &url).await?;
                    let mut repository = chart_repository(ctx, namespace, &spec, &name).await?;
                    let fetch_failed = fetch_error(Reason::ArtifactFailed);
                    let versions = repository.versions().await.map_err(fetch_failed)?;
                    let wanted = if wanted.is_empty() { "*" } else { &wanted };
                    let entry = select_version(&versions, wanted, &"its repository", &name)
                        .map_err(failed)?;
                    let archive = repository.download(&entry).await.map_err(fetch_failed)?;
                    return ChartFiles::unpack(&archive).map_err(failed);
                };
                let inner = clean_path(path, relative).filter(|_| depth < MAX_NESTING);
                let inner = inner.ok_or_else(|| {
                    failed(permanent!("its path leaves the source, or leads in a circle"))
                })?;
                with_dependencies(ctx, namespace, files, &inner, depth + 1, count).await
            };
            let inner = get.await.map_err(|error| {
                error.wrap(|cause| failed(cause.context(format!("its dependency {name}"))))
            })?;
            let ChartMetadata { name, version } = inner.metadata().map_err(failed)?;
            let archive = inner
                .into_versioned_tree(&version)
                .and_then(|files| files.pack().map_err(Error::permanent));
            let archive = archive.map_err(failed)?;
            chart.add(&format!("charts/{name}-{version}.tgz"), archive).map_err(failed)?;
        }
        Ok(chart)
    })
}

/// As in Flux, a HelmRepository with the same address supplies its credentials.
async fn repository_spec(
    ctx: &Context<'_>,
    namespace: &str,
    url: &str,
) -> ReconcileResult<HelmRepositorySpec> {
    if !url.contains("://") {
        let message = "it is not in charts/, and its repository is no address; give one";
        return Err(retryable(Reason::ArtifactFailed, message));
    }
    let hub = ctx.hub();
    let repositories = ctx.observer.list(hub, &kinds::HELM_REPOSITORY, namespace, "").await?;
    let mut specs = repositories.iter().filter_map(|found| found.spec::<HelmRepositorySpec>().ok());
    let same = specs.find(|spec| spec.url.trim_end_matches('/') == url.trim_end_matches('/'));
    Ok(same.unwrap_or_else(|| HelmRepositorySpec::from_url(url)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_must_be_what_its_index_says() {
        let mut files = Tree::default();
        files.insert("web/Chart.yaml", "{name: web, version: 1.0.0}").unwrap();
        let check_identity = |version| {
            ChartFiles::from_package(&files).unwrap().check_identity("web", version).err()
        };
        assert!(check_identity("1.0.0").is_none());
        assert!(check_identity("2.0.0").unwrap().message().contains("correct the index"));
        assert!(ChartFiles::unpack(b"<html>").err().unwrap().message().contains("not a readable"));
    }
}
