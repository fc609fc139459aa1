//! Receiver, Alert and Provider.

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{CommonStatus, LocalRef, or};
use crate::{GoDuration, Object};

/// Whose webhooks to accept, and what to reconcile on one.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "notification.toolkit.fluxcd.io",
    version = "v1",
    kind = "Receiver",
    doc = "A webhook that has sources fetched at once.",
    namespaced,
    status = "ReceiverStatus"
)]
#[serde(rename_all = "camelCase")]
pub struct ReceiverSpec {
    /// The sender: generic, generic-hmac, github, gitlab, bitbucket, harbor, dockerhub, quay, nexus or acr.
    #[serde(rename = "type")]
    #[schemars(with = "String")]
    pub type_: ReceiverType,
    /// For GitHub, GitLab and Bitbucket, the events to accept; by default all.
    #[serde(default)]
    pub events: Vec<String>,
    /// The objects to reconcile.
    pub resources: Vec<ObjectSelector>,
    /// A Secret with `token`.
    pub secret_ref: LocalRef,
    /// How often to check the Secret. A change is seen at once.
    pub interval: Option<GoDuration>,
    /// Refuses webhooks.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ReceiverType {
    Generic,
    GenericHmac,
    Github,
    Gitlab,
    Bitbucket,
    Harbor,
    Dockerhub,
    Quay,
    Nexus,
    Acr,
}

/// The observed state of a Receiver.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ReceiverStatus {
    #[serde(flatten)]
    pub common: CommonStatus,
    /// The path to send webhooks to.
    pub webhook_path: Option<String>,
}

/// One object, or with the name `*`, all of a kind that have some labels.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ObjectSelector {
    /// The object's apiVersion, of which only the group counts.
    pub api_version: Option<String>,
    /// The object's kind.
    pub kind: String,
    /// The object's name, or `*`.
    pub name: String,
    /// The object's namespace, if it is another. Only a trusted namespace may name one.
    pub namespace: Option<String>,
    /// The labels that the object must have.
    #[serde(default)]
    pub match_labels: BTreeMap<String, String>,
}

impl ObjectSelector {
    pub fn namespace<'a>(&'a self, default: &'a str) -> &'a str {
        or(&self.namespace, default)
    }

    pub fn matches_name(&self, name: &str) -> bool {
        self.name == "*" || self.name == name
    }

    pub fn matches_labels(&self, object: &Object) -> bool {
        self.match_labels.iter().all(|(key, value)| object.label(key) == Some(value))
    }
}

/// Which Events to send, and where.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "notification.toolkit.fluxcd.io",
    version = "v1beta3",
    kind = "Alert",
    doc = "Sends the Events of some objects to a Provider.",
    namespaced
)]
#[serde(rename_all = "camelCase")]
pub struct AlertSpec {
    /// The Provider to send to.
    pub provider_ref: LocalRef,
    /// The objects whose Events are sent. They may be of Flux's kinds or of Farside's.
    pub event_sources: Vec<ObjectSelector>,
    /// With `error`, only Warning Events are sent; `info` by default.
    #[serde(default)]
    pub event_severity: Severity,
    /// Regular expressions, of which a message must match one.
    #[serde(default)]
    pub inclusion_list: Vec<String>,
    /// Regular expressions, of which a message must match none.
    #[serde(default)]
    pub exclusion_list: Vec<String>,
    /// Added to each notification.
    #[serde(default)]
    pub event_metadata: BTreeMap<String, String>,
    /// The same as `summary` in eventMetadata.
    pub summary: Option<String>,
    /// Drops Events.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    #[default]
    Info,
    Error,
}

/// Where to send, and in what form.
#[derive(CustomResource, Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "notification.toolkit.fluxcd.io",
    version = "v1beta3",
    kind = "Provider",
    doc = "A service that Alerts send to.",
    namespaced
)]
#[serde(rename_all = "camelCase")]
pub struct ProviderSpec {
    /// The service: generic, generic-hmac, slack, msteams or alertmanager.
    #[serde(rename = "type")]
    #[schemars(with = "String")]
    pub type_: ProviderType,
    /// The URL to post to, unless the Secret has it.
    pub address: Option<String>,
    /// The Slack channel.
    pub channel: Option<String>,
    /// The name to post under in Slack.
    pub username: Option<String>,
    /// A Secret with any of `address`, `token`, `username` and `password`, and `headers`.
    pub secret_ref: Option<LocalRef>,
    /// A Secret with `ca.crt` for a private CA; and `tls.crt` and `tls.key` for a client's own.
    pub cert_secret_ref: Option<LocalRef>,
    /// How long a request may take; 15s by default.
    pub timeout: Option<GoDuration>,
    /// Drops Events.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProviderType {
    Generic,
    GenericHmac,
    Slack,
    Msteams,
    Alertmanager,
}
