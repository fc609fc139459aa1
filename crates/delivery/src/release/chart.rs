//! Choosing a chart's version, fetching it, and making sure that helm may open it.

use std::time::Duration;

use farside_api::flux::{ChartSpec, HelmRepositorySpec, Reason, given};
use farside_api::{GoDuration, kinds, sha256_hex};
use farside_manifest::{Tree, parse_rendered};
use serde_json::Value;

use super::Pass;
use crate::halt::Halt;
use crate::source::{self, Available, Listing, listings};
use crate::tool::{disk_error, off_thread};
use crate::version_range::VersionRange;

const MAX_NESTING: usize = 8;

/// A version in a repository's index.
pub(super) struct Choice {
    source: Available,
    pub name: String,
    pub listing: Listing,
}

/// A chart that is ready for helm.
#[derive(Debug, Default)]
pub(super) struct Package {
    pub archive: Vec<u8>,
    pub mentions: Mentions,
}

/// What a text suggests about hooks. Only rendering tells for sure.
#[derive(Debug, Default, Clone, Copy)]
pub(super) struct Mentions {
    pub hooks: bool,
    pub post_hooks: bool,
}

impl Mentions {
    pub fn note(&mut self, text: &str) {
        self.hooks |= text.contains("helm.sh/hook");
        self.post_hooks |= text.contains("post-install") || text.contains("post-upgrade");
    }
}

impl Choice {
    /// `known` spares reading the index again while neither it nor the spec has changed.
    pub async fn of(
        pass: &Pass<'_>,
        chart: &ChartSpec,
        known: &mut Option<((i64, String), Listing)>,
    ) -> Result<Self, Halt> {
        let wanted = given(&chart.version).unwrap_or("*");
        let range = VersionRange::parse(wanted).map_err(|why| {
            Halt::Stalled(Reason::InvalidSpec, format!("spec.chart.spec.version: {why}"))
        })?;
        let repository = pass.source_name(
            "spec.chart.spec.sourceRef",
            &chart.source_ref,
            &kinds::HELM_REPOSITORY,
        )?;
        let source = Available::of(pass, &repository, Reason::SourceNotReady).await?;
        let (name, key) =
            (chart.chart.clone(), (pass.object.generation(), source.artifact.digest.clone()));
        if let Some((_, listing)) = known.as_ref().filter(|(known, _)| *known == key) {
            return Ok(Self { source, name, listing: listing.clone() });
        }
        // A release that runs has not failed because its repository drops the version.
        let runs = pass.is_observed()
            && pass.status.common.conditions.is_true(farside_api::flux::RELEASED);
        let reason = if runs { Reason::SourceNotReady } else { Reason::ArtifactFailed };
        let lacking = |why: String| Halt::Blocked(reason, why);
        let versions = listings(&source.read(&pass.engine.store).map_err(lacking)?, &name)
            .map_err(|e| lacking(e.to_string()))?;
        let exact = versions.iter().find(|listing| listing.version == wanted);
        let Some(listing) =
            exact.or_else(|| range.highest(&versions, |listing| &listing.version)).cloned()
        else {
            let some: Vec<_> =
                versions.iter().take(5).map(|listing| listing.version.as_str()).collect();
            return Err(lacking(match some.join(", ") {
                none if none.is_empty() => format!(
                    "{repository} has no chart {name:?}; publish it, or correct spec.chart.spec.chart"
                ),
                some => format!(
                    "{repository} has no version {wanted} of the chart {name}; it has {some}"
                ),
            }));
        };
        *known = Some((key, listing.clone()));
        Ok(Self { source, name, listing })
    }

    pub async fn fetch(&self, pass: &Pass<'_>, checks_schema: bool) -> Result<Package, Halt> {
        let failed =
            |why: String| Halt::Failed(Reason::ArtifactFailed, format!("the chart {self}: {why}"));
        let (store, owner, listed) =
            (&pass.engine.store, pass.object.uid(), self.listing.sha256.as_ref());
        let archive = match listed.and_then(|digest| store.get(owner, digest)) {
            Some(stored) => stored,
            None => {
                let archive = self.download(pass).await.map_err(|halt| match halt {
                    Halt::Blocked(_, why) | Halt::Failed(_, why) | Halt::Stalled(_, why) => {
                        failed(why)
                    }
                    hub => hub,
                })?;
                if listed.is_some_and(|listed| *listed != sha256_hex(&archive)) {
                    return Err(failed(
                        "its SHA-256 is not the one in the index; publish both again".into(),
                    ));
                }
                store.put(owner, &archive).map_err(|e| failed(disk_error(e)))?;
                archive
            }
        };
        let (name, version) = (self.name.clone(), self.listing.version.clone());
        off_thread(move || open(&archive, &name, &version, checks_schema)).await.map_err(failed)
    }

    async fn download(&self, pass: &Pass<'_>) -> Result<Vec<u8>, Halt> {
        let failed = |why: String| Halt::Failed(Reason::ArtifactFailed, why);
        let spec: HelmRepositorySpec =
            self.source.source.spec().map_err(|e| failed(e.to_string()))?;
        let mut remote =
            source::remote(pass, &self.source.source, &spec.url, spec.secret_ref.as_ref()).await?;
        remote.passes_credentials = spec.pass_credentials;
        let timeout = spec.timeout.unwrap_or(GoDuration(Duration::from_secs(60)));
        let fetch =
            remote.get(remote.at(&self.listing.url).map_err(failed)?, Reason::ArtifactFailed);
        Ok(tokio::time::timeout(timeout.0, fetch)
            .await
            .map_err(|_| failed(format!("it did not arrive in {timeout}")))??
            .0)
    }
}

impl std::fmt::Display for Choice {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}@{}", self.name, self.listing.version)
    }
}

fn open(archive: &[u8], name: &str, version: &str, checks_schema: bool) -> Result<Package, String> {
    let files = Tree::unpack(archive).map_err(|e| e.to_string())?;
    let own = files
        .under("")
        .find(|(path, _)| path.split_once('/').is_some_and(|(_, rest)| rest == "Chart.yaml"));
    let own = parse_rendered(own.ok_or("it has no Chart.yaml")?.1)
        .map_err(|e| format!("Chart.yaml: {e}"))?
        .pop()
        .unwrap_or_default();
    // Otherwise the installed chart would never be the wanted one, and be upgraded for ever.
    if own["name"] != name || own["version"].as_str().is_some_and(|own| own != version) {
        return Err(format!(
            "its Chart.yaml says {} {}; correct the index",
            own["name"], own["version"]
        ));
    }
    let mut mentions = Mentions::default();
    Ok(Package { archive: vet(&files, checks_schema, 0, &mut mentions)?, mentions })
}

/// Packs the files again, subcharts too, so that helm reads exactly what was checked.
fn vet(
    files: &Tree,
    checks_schema: bool,
    depth: usize,
    mentions: &mut Mentions,
) -> Result<Vec<u8>, String> {
    let mut vetted = Tree::default();
    for (path, content) in files.under("") {
        let within = |why: String| format!("{path}: {why}");
        let content = if path.ends_with(".tgz") && path.contains("charts") {
            if depth >= MAX_NESTING {
                return Err(within("subcharts are nested too deeply".into()));
            }
            let inner = Tree::unpack(content).map_err(|e| within(e.to_string()))?;
            vet(&inner, checks_schema, depth + 1, mentions).map_err(within)?
        } else {
            if checks_schema && path.contains("values.schema.json") && !path.contains(".json.") {
                check_schema(content).map_err(|why| {
                    within(format!("{why}; set disableSchemaValidation under install and upgrade"))
                })?;
            }
            mentions.note(&String::from_utf8_lossy(content));
            content.to_vec()
        };
        vetted.insert(path, content).map_err(|e| e.to_string())?;
    }
    vetted.pack().map_err(|e| e.to_string())
}

/// Helm follows a schema's references to files and to the network.
fn check_schema(content: &[u8]) -> Result<(), String> {
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
    if content.trim_ascii().is_empty() {
        return Ok(());
    }
    let schema: Value = serde_json::from_slice(content).map_err(|e| format!("not JSON: {e}"))?;
    let mut unvisited = vec![&schema];
    while let Some(value) = unvisited.pop() {
        unvisited.extend(value.as_array().into_iter().flatten());
        for (key, value) in value.as_object().into_iter().flatten() {
            let is_local = match (key.as_str(), value.as_str()) {
                ("$ref" | "$dynamicRef" | "$recursiveRef", Some(target)) => target.starts_with('#'),
                ("$schema", Some(url)) => ["http", "https"]
                    .iter()
                    .any(|s| url.starts_with(&format!("{s}://json-schema.org/"))),
                _ => true,
            };
            if !is_local {
                return Err(format!("a {key} points outside the schema, which is refused"));
            }
            unvisited.push(value);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chart(extra: &str, content: impl Into<Vec<u8>>) -> Vec<u8> {
        let mut files = Tree::default();
        files.insert("web/Chart.yaml", "{name: web, version: 1.0.0}").unwrap();
        files.insert(&format!("web/{extra}"), content).unwrap();
        files.pack().unwrap()
    }

    #[test]
    fn a_schema_may_refer_only_to_itself() {
        let reaching =
            chart("values.schema.json", r#"{"allOf": [{"$ref": "file:///etc/passwd"}]}"#);
        for archive in [reaching.clone(), chart("charts/inner.tgz", reaching)] {
            assert!(open(&archive, "web", "1.0.0", true).unwrap_err().contains("points outside"));
            assert!(open(&archive, "web", "1.0.0", false).is_ok());
        }
        let local = r##"{"$schema": "http://json-schema.org/draft-07/schema#", "$ref": "#/definitions/a"}"##;
        assert!(open(&chart("values.schema.json", local), "web", "1.0.0", true).is_ok());
    }

    #[test]
    fn a_chart_must_be_what_its_index_says() {
        assert!(
            open(&chart("a", ""), "web", "2.0.0", true).unwrap_err().contains("correct the index")
        );
        assert!(open(b"<html>", "web", "1.0.0", true).unwrap_err().contains("not a readable"));
    }
}
