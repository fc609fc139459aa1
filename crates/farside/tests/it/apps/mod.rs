//! StarlingX applications, and the packages that these tests are made of.

mod commands;
mod declared;
mod offline;
mod plain;
pub mod updates;

use farside_api::app::{AppState, AppStatus};
use farside_api::{Object, ObjectRef, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, failed, until};
use crate::manifests::*;

/// One release of the chart `part`, with more of its Armada document.
type Part = (&'static str, Value);

/// An Armada package for the test's namespace, whose parts are applied in turn. Each makes a
/// ConfigMap of its values; with `pod: true`, a Deployment; with `job`, a Job that runs that; and
/// with `fixed`, a ConfigMap whose name is not the release's.
pub fn armada(
    name: &str,
    namespace: &str,
    version: &str,
    metadata: &str,
    parts: &[Part],
) -> Vec<(&'static str, String)> {
    let document = |kind: &str, name: &str, data: Value| {
        json!({"schema": format!("armada/{kind}/v1"), "metadata": {"name": name}, "data": data})
            .to_string()
    };
    let chart = |(part, rest): &Part| {
        let source = json!({"location": "http://172.17.0.1/helm_charts/starlingx/part-0.1.0.tgz"});
        let data = json!({"chart_name": part, "release": part, "namespace": namespace, "source": source, "test": false, "dependencies": ["toolkit"]});
        document("Chart", part, merged(data, rest.clone()))
    };
    let mut documents: Vec<_> = parts.iter().map(chart).collect();
    documents.extend([
        document("Chart", "toolkit", json!({"source": {"location": "toolkit-0.2.0.tgz"}})),
        document("ChartGroup", "all", json!({"sequenced": true, "chart_group": parts.iter().map(|(part, _)| *part).collect::<Value>()})),
        document("Manifest", "the-manifest", json!({"release_prefix": "p", "chart_groups": ["all"]})),
    ]);
    let release_name = "{{ .Release.Name }}";
    let container = json!({"envFrom": [{"configMapRef": {"name": "{{ .Values.gate | default .Release.Name }}"}}]});
    let job = merged(
        serde_json::from_str(&job(release_name, None, json!({"command": ["{{ .Values.job }}"]})))
            .unwrap(),
        json!({"metadata": {"labels": {"app": release_name}}}),
    );
    vec![
        ("metadata.yaml", format!("app_name: {name}\napp_version: {version}\n{metadata}\n")),
        ("manifest.yaml", documents.join("\n---\n")),
        ("charts/part/Chart.yaml", "apiVersion: v1\nname: part\nversion: 0.1.0\n".into()),
        (
            "charts/part/requirements.yaml",
            "dependencies: [{name: toolkit, version: '>= 0.1.0'}]\n".into(),
        ),
        ("charts/part/values.yaml", "word: chart\nother: chart\n".into()),
        ("charts/part/templates/map.yaml", config_map(release_name, "{{ include `word` . }}")),
        (
            "charts/part/templates/pod.yaml",
            format!(
                "{{{{ if .Values.pod }}}}\n{}\n{{{{ end }}}}",
                deployment(release_name, container)
            ),
        ),
        (
            "charts/part/templates/job.yaml",
            format!("{{{{ if .Values.job }}}}\n{job}\n{{{{ end }}}}"),
        ),
        (
            "charts/part/templates/fixed.yaml",
            format!(
                "{{{{ if .Values.fixed }}}}\n{}\n{{{{ end }}}}",
                config_map("p-fixed", "{{ .Values.fixed }}")
            ),
        ),
        ("charts/toolkit/Chart.yaml", "apiVersion: v2\nname: toolkit\nversion: 0.2.0\n".into()),
        (
            "charts/toolkit/templates/_word.tpl",
            r#"{{ define "word" }}{{ required "say a word" .Values.word }}{{ end }}"#.into(),
        ),
    ]
}

pub fn values(values: Value) -> Value {
    json!({"values": values})
}

/// A part that cannot be rendered.
pub fn mute() -> Value {
    values(json!({"word": ""}))
}

impl Case {
    /// Writes a package of the application that is called like the test, and gives its folder.
    pub fn armada(&self, version: &str, metadata: &str, parts: &[Part]) -> String {
        self.package(self.name, version, metadata, parts)
    }

    pub fn package(&self, name: &str, version: &str, metadata: &str, parts: &[Part]) -> String {
        let folder = format!("packages/{name}-{version}");
        tree(&armada(name, self.name, version, metadata, parts))
            .write_to(&self.layout.root().join(&folder))
            .unwrap();
        folder
    }

    /// The same, in Flux form.
    pub fn fluxed(&self, version: &str, metadata: &str, parts: &[Part]) -> String {
        let folder = self.armada(version, metadata, parts);
        self.farside(&format!("app convert {folder} --out {folder}.tgz"));
        folder + ".tgz"
    }

    pub fn refusal(&self, arguments: &str) -> String {
        failed(self.run("hub", &format!("farside {arguments}")))
    }

    pub fn app(&self) -> ObjectRef {
        ObjectRef::new(kinds::APP, "default", &format!("{}.site-1", self.name))
    }

    /// Waits until the present generation has brought the App to this state and version.
    pub async fn reaches(&self, app: &ObjectRef, state: AppState, version: &str) -> AppStatus {
        let is_there = |found: &Object| {
            let status: AppStatus = found.status().unwrap();
            (status.observed_generation, status.state, status.version.as_deref())
                == (found.generation(), state, Some(version))
        };
        until(&self.hub, app, |found| found.is_some_and(is_there)).await.status().unwrap()
    }

    /// The word that a part's values give it at the site.
    pub async fn word(&self, part: &str) -> Option<String> {
        let found =
            self.site.get(&self.at_site(kinds::CONFIG_MAP, &format!("p-{part}"))).await.unwrap();
        found.map(|found| found.text("/data/key").unwrap().into())
    }

    pub async fn pods(&self, part: &str) -> Vec<String> {
        let pods = self.site.list(&kinds::POD, self.name, &format!("app=p-{part}")).await.unwrap();
        pods.iter().filter(|pod| !pod.is_deleting()).map(|pod| pod.uid().into()).collect()
    }
}

#[track_caller]
pub fn assert_contains(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is not in:\n{text}");
    }
}
