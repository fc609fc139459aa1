//! An Event, in the form that each kind of Provider takes.

use std::collections::BTreeMap;

use farside_api::flux::{AlertSpec, ProviderSpec, ProviderType, Severity};
use farside_api::{Kind, Object, ObjectRef};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, ObjectReference};
use serde::Serialize;
use serde_json::{Value, json};

use super::cursor::Cursor;

/// On an object, annotations with this prefix go into its notifications.
const METADATA_PREFIX: &str = "event.toolkit.fluxcd.io/";
const SUMMARY: &str = "summary";

/// What Flux posts to a generic webhook.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Notification {
    involved_object: ObjectReference,
    pub severity: Severity,
    timestamp: Timestamp,
    pub message: String,
    reason: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    metadata: BTreeMap<String, String>,
    pub reporting_controller: String,
}

fn with_prefix(object: &Object, prefix: &str) -> BTreeMap<String, String> {
    let annotations = object.metadata.annotations.iter().flatten();
    annotations
        .filter_map(|(key, value)| Some((key.strip_prefix(prefix)?.into(), value.clone())))
        .collect()
}

/// So that a message can neither mention anyone nor hide a link.
fn slack_text(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

impl Notification {
    /// By the API server's clock, which a wrong one elsewhere cannot move.
    pub fn cursor_of(event: &Object) -> Cursor {
        let time = event.metadata.creation_timestamp.as_ref().map(|time| time.0);
        Cursor {
            version: event.resource_version().unwrap_or_default(),
            time: time.unwrap_or_default(),
        }
    }

    pub fn from_event(object: &Object) -> Option<Self> {
        let event: Event = object.parse().ok()?;
        // Whoever may write Events in one namespace must not speak for another.
        if event.involved_object.namespace.as_deref() != Some(object.namespace()) {
            return None;
        }
        let group = event.involved_object.api_version.as_ref()?.split('/').next()?;
        let is_warning = event.type_.as_deref() == Some("Warning");
        Some(Self {
            metadata: with_prefix(object, &format!("{group}/")),
            severity: if is_warning { Severity::Error } else { Severity::Info },
            timestamp: event.last_timestamp.map_or(Self::cursor_of(object).time, |time| time.0),
            message: event.message?,
            reason: event.reason?,
            reporting_controller: event
                .source
                .and_then(|source| source.component)
                .unwrap_or_default(),
            involved_object: event.involved_object,
        })
    }

    pub fn object_ref(&self) -> ObjectRef {
        let ObjectReference { api_version, kind, namespace, name, .. } =
            self.involved_object.clone();
        let kind = Kind::new(api_version.unwrap_or_default(), kind.unwrap_or_default());
        ObjectRef::new(kind, &namespace.unwrap_or_default(), &name.unwrap_or_default())
    }

    /// The Event's own metadata wins over the Alert's, and that over the object's.
    pub fn add_metadata(&mut self, object: &Object, alert: &AlertSpec) {
        let mut metadata = with_prefix(object, METADATA_PREFIX);
        metadata.extend(alert.event_metadata.clone());
        metadata.extend(alert.summary.clone().map(|summary| (SUMMARY.into(), summary)));
        metadata.append(&mut self.metadata);
        self.metadata = metadata;
    }

    fn title(&self) -> String {
        let ObjectRef { kind, namespace, name } = self.object_ref();
        format!("{}/{name}.{namespace}", kind.name.to_lowercase())
    }

    pub fn payload(&self, provider: &ProviderSpec) -> Value {
        match provider.type_ {
            ProviderType::Generic | ProviderType::GenericHmac => json!(self),
            ProviderType::Slack => self.for_slack(provider),
            ProviderType::Msteams => self.for_teams(),
            ProviderType::Alertmanager => self.for_alertmanager(),
        }
    }

    fn for_slack(&self, provider: &ProviderSpec) -> Value {
        let text = slack_text(&self.message);
        let field = |(key, value): (&String, &String)| json!({"title": slack_text(key), "value": slack_text(value), "short": false});
        let attachment = json!({
            "fallback": format!("{}: {}", self.title(), text.lines().next().unwrap_or_default()),
            "color": if self.severity == Severity::Error { "danger" } else { "good" },
            "author_name": self.title(),
            "text": text,
            "fields": Vec::from_iter(self.metadata.iter().map(field)),
        });
        let username = provider.username.as_ref().unwrap_or(&self.reporting_controller);
        let mut payload =
            json!({"channel": provider.channel, "username": username, "attachments": [attachment]});
        farside_cluster::drop_nulls(&mut payload);
        payload
    }

    /// An Adaptive Card of text runs, which Teams does not read as Markdown.
    fn for_teams(&self) -> Value {
        let line = |text: String, weight, color| json!({"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text, "weight": weight, "color": color}]});
        let color = if self.severity == Severity::Error { "attention" } else { "default" };
        let mut body = vec![
            line(self.title(), "bolder", "default"),
            line(self.message.clone(), "default", color),
        ];
        body.extend(
            self.metadata
                .iter()
                .map(|(key, value)| line(format!("{key}: {value}"), "lighter", "default")),
        );
        let card = json!({"type": "AdaptiveCard", "version": "1.4", "msteams": {"width": "Full"}, "body": body});
        json!({"type": "message", "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}]})
    }

    /// The names and labels are Flux's, so that routes made for it keep working.
    fn for_alertmanager(&self) -> Value {
        let ObjectRef { kind, namespace, name } = self.object_ref();
        let mut metadata = self.metadata.clone();
        let mut annotations = json!({"message": self.message, SUMMARY: metadata.remove(SUMMARY)});
        farside_cluster::drop_nulls(&mut annotations);
        let label_name = |key: &str| key.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let mut labels: Value =
            metadata.iter().map(|(key, value)| (label_name(key), value.as_str())).collect();
        let product = if kind.group().ends_with(".fluxcd.io") { "Flux" } else { "Farside" };
        let mut letters = self.reason.chars();
        let first = letters.next().unwrap_or_default().to_uppercase();
        let own = json!({
            "alertname": format!("{product}{}{first}{}", kind.name, letters.as_str().to_lowercase()),
            "severity": self.severity,
            "reason": self.reason,
            "kind": kind.name,
            "name": name,
            "namespace": namespace,
            "reportingcontroller": self.reporting_controller,
        });
        farside_manifest::merge_values(&mut labels, own);
        // With no start, it counts from now: one that comes late would otherwise be over already.
        json!([{"labels": labels, "annotations": annotations}])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload(type_: &str) -> Value {
        let about = json!({"apiVersion": "helm.toolkit.fluxcd.io/v2", "kind": "HelmRelease", "namespace": "edge", "name": "upf"});
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": "edge", "annotations": {"helm.toolkit.fluxcd.io/revision": "1.2.0"}},
            "involvedObject": about,
            "type": "Warning",
            "reason": "UpgradeFailed",
            "message": "<!channel> [a](b)",
            "source": {"component": "farside"},
        });
        let mut notification =
            Notification::from_event(&Object::from_value(event).unwrap()).unwrap();
        let annotations = json!({"event.toolkit.fluxcd.io/on-call": "core", "event.toolkit.fluxcd.io/region": "any"});
        let object = Object::from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
        let metadata = json!({"region": "north", "revision": "mine"});
        let alert = json!({"providerRef": {"name": "a"}, "eventSources": [], "summary": "calls", "eventMetadata": metadata});
        notification.add_metadata(&object, &serde_json::from_value(alert).unwrap());
        notification.payload(&serde_json::from_value(json!({"type": type_})).unwrap())
    }

    #[test]
    fn each_service_gets_the_message_as_text_with_its_metadata() {
        let metadata =
            json!({"on-call": "core", "region": "north", "revision": "1.2.0", "summary": "calls"});
        for (type_, pointer, expected) in [
            ("generic", "/metadata", metadata),
            ("generic", "/severity", json!("error")),
            ("slack", "/attachments/0/text", json!("&lt;!channel&gt; [a](b)")),
            ("slack", "/attachments/0/author_name", json!("helmrelease/upf.edge")),
            ("msteams", "/attachments/0/content/body/1/inlines/0/text", json!("<!channel> [a](b)")),
            ("alertmanager", "/0/labels/alertname", json!("FluxHelmReleaseUpgradefailed")),
            ("alertmanager", "/0/labels/on_call", json!("core")),
            ("alertmanager", "/0/annotations/summary", json!("calls")),
        ] {
            assert_eq!(payload(type_).pointer(pointer), Some(&expected), "{type_}");
        }
    }
}
