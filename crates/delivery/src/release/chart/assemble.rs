//! Putting a chart together: from an archive or from Git, with its dependencies and values files.

use std::sync::atomic::{AtomicUsize, Ordering};

use farside_api::flux::{ChartSpec, HelmRepositorySpec, Reason};
use farside_api::kinds;
use farside_manifest::to_flow_yaml;
use farside_manifest::{Tree, clean_path, merge_values, parse_rendered};
use futures::future::BoxFuture;
use serde::Deserialize;
use serde_json::{Value, json};

use super::package::MAX_NESTING;
use super::{Pass, pick};
use crate::halt::Halt;
use crate::source::{Patterns, Shelf};

const MAX_DEPENDENCIES: usize = 200;

/// A chart's files, with Chart.yaml at the root.
pub(super) struct Folder(Tree);

pub(super) struct Metadata {
    pub name: String,
    pub version: String,
}

/// As in Helm, a later document is laid over an earlier one.
fn map_in(text: &[u8], name: &str) -> Result<Value, String> {
    let mut merged = json!({});
    for document in parse_rendered(text).map_err(|error| format!("{name}: {error}"))? {
        if !document.is_object() {
            return Err(format!("{name} must hold a map"));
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

impl Folder {
    pub fn unpack(archive: &[u8]) -> Result<Self, String> {
        Self::within(&Tree::unpack(archive).map_err(|error| error.to_string())?)
    }

    /// The chart in a package's one folder, or at its root.
    pub fn within(files: &Tree) -> Result<Self, String> {
        let mut folders = files.under("").filter_map(|(path, _)| path.strip_suffix("/Chart.yaml"));
        let folder = folders
            .find(|folder| !folder.contains('/'))
            .filter(|_| files.get("Chart.yaml").is_none());
        Self::copied(files, folder.unwrap_or_default(), &Patterns::default())
    }

    /// The chart at a path of a repository: a folder, less what its .helmignore names, or a package.
    pub fn at(files: &Tree, path: &str) -> Result<Self, String> {
        if let Some(archive) = files.get(path) {
            return Self::unpack(archive);
        }
        let mut patterns = Patterns::default();
        let list = files.get(format!("{path}/.helmignore").trim_start_matches('/'));
        patterns.add(
            "",
            &format!("/templates/.*\n{}", String::from_utf8_lossy(list.unwrap_or_default())),
        );
        Self::copied(files, path, &patterns).map_err(|why| format!("the folder {path:?}: {why}"))
    }

    fn copied(files: &Tree, folder: &str, patterns: &Patterns) -> Result<Self, String> {
        let mut own = Self(Tree::default());
        for (path, content) in files.under(folder) {
            let path = path[folder.len()..].trim_start_matches('/');
            if !patterns.leave_out(path) {
                own.add(path, content)?;
            }
        }
        own.metadata().map(|_| own)
    }

    fn add(&mut self, path: &str, content: impl Into<Vec<u8>>) -> Result<(), String> {
        self.0.insert(path, content).map_err(|error| error.to_string())
    }

    fn read(&self, name: &str) -> Result<Option<Value>, String> {
        self.0.get(name).map(|text| map_in(text, name)).transpose()
    }

    pub fn metadata(&self) -> Result<Metadata, String> {
        let own = self.read("Chart.yaml")?.ok_or("it has no Chart.yaml")?;
        let [name, version] = ["name", "version"].map(|field| text(&own[field]));
        if name.is_empty() || name.contains('/') || version.is_empty() {
            return Err("its Chart.yaml needs a name and a version".into());
        }
        Ok(Metadata { name, version })
    }

    /// Otherwise the installed chart would never be the wanted one, and be upgraded for ever.
    pub fn checked(self, name: &str, version: &str) -> Result<Self, String> {
        match self.metadata()? {
            own if own.name == name && own.version == version => Ok(self),
            own => {
                Err(format!("its Chart.yaml says {} {}; correct the index", own.name, own.version))
            }
        }
    }

    /// `valuesFiles` lie in `repository` if there is one, and otherwise in the chart.
    pub fn take_values(
        &mut self,
        spec: &ChartSpec,
        repository: Option<&Tree>,
    ) -> Result<(), String> {
        let mut merged = None;
        for path in &spec.values_files {
            match clean_path("", path).and_then(|path| repository.unwrap_or(&self.0).get(&path)) {
                Some(text) => merge_values(merged.get_or_insert(json!({})), map_in(text, path)?),
                None if spec.ignore_missing_values_files => {}
                None => {
                    return Err(format!(
                        "it has no values file {path}; correct valuesFiles, or set ignoreMissingValuesFiles"
                    ));
                }
            }
        }
        merged.map_or(Ok(()), |merged| self.add("values.yaml", to_flow_yaml(&merged)))
    }

    /// The files of a package with this version.
    pub fn versioned(mut self, version: &str) -> Result<Tree, String> {
        let own = self.metadata()?;
        if let Some(mut fields) = self.read("Chart.yaml")?.filter(|_| own.version != version) {
            fields["version"] = version.into();
            self.add("Chart.yaml", to_flow_yaml(&fields))?;
        }
        let mut package = Tree::default();
        package.graft(&own.name, &self.0).map_err(|error| error.to_string())?;
        Ok(package)
    }

    /// What it depends on and does not hold. A lock file has the last word on versions.
    fn missing(&self) -> Result<Vec<Value>, String> {
        let mut listed = Vec::new();
        for name in ["Chart.lock", "requirements.lock", "requirements.yaml", "Chart.yaml"] {
            if listed.is_empty() {
                listed = self
                    .read(name)?
                    .and_then(|file| file["dependencies"].as_array().cloned())
                    .unwrap_or_default();
            }
        }
        let mut held = Vec::new();
        for (path, content) in self.0.under("charts") {
            match path.split('/').collect::<Vec<_>>()[..] {
                [_, _, "Chart.yaml"] => held.push(text(&map_in(content, path)?["name"])),
                [_, file] if file.ends_with(".tgz") => {
                    held.push(Self::unpack(content)?.metadata()?.name)
                }
                _ => {}
            }
        }
        listed.retain(|dependency| !held.contains(&text(&dependency["name"])));
        Ok(listed)
    }
}

/// The chart at `path` in a Git repository of `namespace`, as `helm dependency build` would leave it.
pub(super) fn with_dependencies<'a>(
    pass: &'a Pass<'_>,
    namespace: &'a str,
    files: &'a Tree,
    path: &'a str,
    depth: usize,
    count: &'a AtomicUsize,
) -> BoxFuture<'a, Result<Folder, Halt>> {
    Box::pin(async move {
        let failed = |why: String| Halt::Failed(Reason::ArtifactFailed, why);
        let mut chart = Folder::at(files, path).map_err(failed)?;
        for dependency in chart.missing().map_err(failed)? {
            let [name, wanted, url] =
                ["name", "version", "repository"].map(|field| text(&dependency[field]));
            if count.fetch_add(1, Ordering::Relaxed) >= MAX_DEPENDENCIES {
                return Err(failed(format!(
                    "it has more than {MAX_DEPENDENCIES} dependencies in all"
                )));
            }
            let get = async {
                let Some(relative) = url.strip_prefix("file://") else {
                    let mut shelf = Shelf::of(
                        pass,
                        namespace,
                        &repository(pass, namespace, &url).await?,
                        &name,
                    )
                    .await?;
                    let wanted = if wanted.is_empty() { "*" } else { &wanted };
                    let listing = pick(&shelf.versions().await?, wanted, &"its repository", &name)
                        .map_err(failed)?;
                    return Folder::unpack(&shelf.download(&listing).await?).map_err(failed);
                };
                let inner = clean_path(path, relative).filter(|_| depth < MAX_NESTING);
                let inner = inner.ok_or_else(|| {
                    failed("its path leaves the source, or leads in a circle".into())
                })?;
                with_dependencies(pass, namespace, files, &inner, depth + 1, count).await
            };
            let inner = get.await.map_err(|halt| {
                halt.reworded(|why| failed(format!("its dependency {name}: {why}")))
            })?;
            let Metadata { name, version } = inner.metadata().map_err(failed)?;
            let archive =
                inner.versioned(&version).and_then(|files| files.pack().map_err(|e| e.to_string()));
            chart
                .add(&format!("charts/{name}-{version}.tgz"), archive.map_err(failed)?)
                .map_err(failed)?;
        }
        Ok(chart)
    })
}

/// As in Flux, a HelmRepository with the same address lends its credentials.
async fn repository(
    pass: &Pass<'_>,
    namespace: &str,
    url: &str,
) -> Result<HelmRepositorySpec, Halt> {
    let failed = |why: &str| Halt::failed(Reason::ArtifactFailed, why);
    if !url.contains("://") {
        return Err(failed("it is not in charts/, and its repository is no address; give one"));
    }
    let known = pass
        .observer
        .list(pass.engine.clusters.hub(), &kinds::HELM_REPOSITORY, namespace, "")
        .await?;
    let mut known = known.iter().filter_map(|found| found.spec::<HelmRepositorySpec>().ok());
    match known.find(|spec| spec.url.trim_end_matches('/') == url.trim_end_matches('/')) {
        Some(spec) => Ok(spec),
        None => {
            let spec = json!({"url": url, "type": if url.starts_with("oci://") { "oci" } else { "default" }});
            HelmRepositorySpec::deserialize(&spec).map_err(|error| failed(&error.to_string()))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chart_must_be_what_its_index_says() {
        let mut files = Tree::default();
        files.insert("web/Chart.yaml", "{name: web, version: 1.0.0}").unwrap();
        let checked = |version| Folder::within(&files).unwrap().checked("web", version).err();
        assert!(
            checked("1.0.0").is_none() && checked("2.0.0").unwrap().contains("correct the index")
        );
        assert!(Folder::unpack(b"<html>").err().unwrap().contains("not a readable"));
    }
}
