//! AppSet: one App for each of the sites that a selector picks.

mod inputs;
mod placeholders;
mod render;

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::inputs::{
    APPLIED_INPUTS, AppliedInputs, Inputs, PENDING_CHANGE, PendingChange, SecretCopy,
};
pub use self::render::{REVISION, Renderer, Revision, SET};
use crate::app::{AppPackageSpec, Override, PodSecurity};
use crate::flux::any_map;
use crate::rollout::Strategy;
use crate::{Conditions, GoDuration, LabelSelector};

/// The annotation that confirms a removal. Its value is the token in the status.
pub const CONFIRMATION: &str = "farside.dev/confirm-removal";

/// What each site runs, and how a change reaches them.
#[derive(CustomResource, Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "farside.dev",
    version = "v1alpha1",
    kind = "AppSet",
    doc = "One App for each of the sites that a selector picks.",
    namespaced,
    status = "AppSetStatus",
    printcolumn = r#"{"name":"Sites","type":"integer","jsonPath":".status.sites"}"#,
    printcolumn = r#"{"name":"Current","type":"integer","jsonPath":".status.current"}"#,
    printcolumn = r#"{"name":"Rollout","type":"string","jsonPath":".status.rollout"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct AppSetSpec {
    /// The Sites, in this namespace. An empty selector picks all.
    pub selector: LabelSelector,
    /// What every site's App has. Its values are the lowest layer.
    pub template: Template,
    /// Layers for the sites that have certain labels. A later one wins.
    #[serde(default)]
    pub groups: Vec<Group>,
    /// The top layer, by the site's name.
    #[serde(default)]
    pub sites: BTreeMap<String, Layer>,
    /// How a change is rolled out. That covers the template, groups and sites, and the variables,
    /// labels, facts and Secrets that they read.
    #[serde(default)]
    pub rollout: Strategy,
    /// If true, a change waits for `farside rollout start`.
    #[serde(default)]
    pub manual: bool,
    /// From how many sites the App may be removed at once with no confirmation; 1 by default.
    pub removal_limit: Option<u32>,
}

impl AppSetSpec {
    pub fn removal_limit(&self) -> u32 {
        self.removal_limit.unwrap_or(1)
    }
}

/// The fields of an App that an AppSet gives.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Template {
    /// The AppPackage, in this namespace.
    pub package: Option<String>,
    /// Where the hub fetches the package, in place of `package`.
    pub source: Option<AppPackageSpec>,
    /// The namespace of a plain chart or a kustomize folder; by default the application's name. It may have placeholders.
    pub target_namespace: Option<String>,
    /// Its Helm release's name; by default the application's name. It may have placeholders.
    pub release_name: Option<String>,
    /// How long it may take to turn healthy; 5m by default.
    pub timeout: Option<GoDuration>,
    /// Values, for a package that has one chart.
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// Sets values for each of its charts, and enables or disables them.
    pub overrides: Vec<Override>,
    /// A Secret with more overrides, which take precedence. Its name may have placeholders, such as `${site.name}`.
    pub overrides_from: Option<String>,
    /// The pod-security level for its namespaces.
    pub pod_security: Option<PodSecurity>,
    /// A Secret to copy to each namespace as `default-registry-key`. Its name may have placeholders.
    pub pull_secret: Option<String>,
}

/// Values for some sites.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Group {
    /// What `appset render` calls it.
    pub name: String,
    /// The sites that get it.
    pub selector: LabelSelector,
    /// Values, for a package that has one chart.
    #[serde(default)]
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// Sets values for each of its charts, and enables or disables them.
    #[serde(default)]
    pub overrides: Vec<Override>,
}

/// Values for one site.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Layer {
    /// Values, for a package that has one chart.
    #[schemars(schema_with = "any_map")]
    pub values: Map<String, Value>,
    /// Sets values for each of its charts, and enables or disables them.
    pub overrides: Vec<Override>,
}

/// The observed state of an AppSet.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AppSetStatus {
    /// The generation that this status describes.
    pub observed_generation: i64,
    /// The revision of the current spec.
    pub revision: Option<String>,
    /// The last revision for which it started a Rollout.
    pub started: Option<String>,
    /// Its newest Rollout.
    pub rollout: Option<String>,
    /// How many sites the selector picks.
    pub sites: u32,
    /// How many of them have that revision, with their current values.
    pub current: u32,
    /// How many sites cannot be given their values.
    pub blocked: u32,
    /// The first of those, each with its cause.
    pub blockages: Vec<String>,
    /// A removal that waits for confirmation.
    pub removal: Option<Removal>,
    /// Ready, with Reconciling or Stalled where they apply.
    pub conditions: Conditions,
}

/// The reasons of an AppSet's Ready condition.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum AppSetReason {
    RolledOut,
    Progressing,
    Invalid,
    ConfirmationNeeded,
    RolloutStopped,
    SitesBlocked,
    SitesFailed,
}

/// Apps that are about to be removed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Removal {
    /// From how many sites.
    pub count: u32,
    /// The first of those.
    pub sites: Vec<String>,
    /// The value to give the annotation `farside.dev/confirm-removal`. It is valid for these Apps only.
    pub token: String,
}
