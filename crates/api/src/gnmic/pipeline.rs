//! Pipeline, and the parts that it joins.

use jiff::Timestamp;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Encoding, GnmicDuration, Labels, NoStatus, ServiceConfig, kind};
use crate::{Conditions, LabelSelector};

kind! { "Pipeline", "pipelines", "PipelineStatus", "What a Cluster collects, and where that goes.",
    pub struct PipelineSpec {
        /// Its Cluster.
        pub cluster_ref: String,
        /// It is off unless this is true.
        #[serde(default)]
        pub enabled: bool,
        /// Tags for every event that its outputs get.
        #[serde(default)]
        pub labels: Labels,
        /// Targets, by name.
        #[serde(default)]
        pub target_refs: Vec<String>,
        /// More, by label. An empty selector picks nothing.
        #[serde(default)]
        pub target_selectors: Vec<LabelSelector>,
        /// Subscriptions, by name.
        #[serde(default)]
        pub subscription_refs: Vec<String>,
        /// More, by label.
        #[serde(default)]
        pub subscription_selectors: Vec<LabelSelector>,
        /// TunnelTargetPolicies, by name.
        #[serde(default)]
        pub tunnel_target_policy_refs: Vec<String>,
        /// More, by label.
        #[serde(default)]
        pub tunnel_target_policy_selectors: Vec<LabelSelector>,
        /// Where events go.
        #[serde(default)]
        pub outputs: OutputSelector,
        /// Where else they come from.
        #[serde(default)]
        pub inputs: InputSelector,
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct OutputSelector {
    /// Outputs, by name.
    pub output_refs: Vec<String>,
    /// More, by label.
    pub output_selectors: Vec<LabelSelector>,
    /// Their Processors, in order.
    pub processor_refs: Vec<String>,
    /// More, which follow in the order of their names.
    pub processor_selectors: Vec<LabelSelector>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct InputSelector {
    /// Inputs, by name.
    pub input_refs: Vec<String>,
    /// More, by label.
    pub input_selectors: Vec<LabelSelector>,
    /// Their Processors, in order.
    pub processor_refs: Vec<String>,
    /// More, which follow in the order of their names.
    pub processor_selectors: Vec<LabelSelector>,
}

/// The observed state of a Pipeline.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PipelineStatus {
    /// Active, Pending, Incomplete, Error or Disabled.
    pub status: String,
    /// The targets that it collects.
    pub targets_count: i32,
    /// Its subscriptions that are in use.
    pub subscriptions_count: i32,
    /// The same, of inputs.
    pub inputs_count: i32,
    /// The same, of outputs.
    pub outputs_count: i32,
    /// The same, of policies.
    pub tunnel_target_policies_count: i32,
    /// Ready and ResourcesResolved.
    #[serde(default)]
    pub conditions: Conditions,
}

/// The reasons of a Pipeline's conditions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
pub enum PipelineReason {
    PipelineReady,
    PipelineDisabled,
    PipelineIncomplete,
    Progressing,
    ClusterNotFound,
    ClusterInvalid,
    ClusterMissingTunnel,
    CollectorFailed,
    TargetsFailed,
    ResourcesResolved,
    ResourcesMissing,
}

kind! { "Subscription", "subscriptions", "NoStatus", "What is asked of a target.",
    #[serde(default)]
    pub struct SubscriptionSpec {
        /// gNMI paths.
        pub paths: Vec<String>,
        /// What comes before each.
        pub prefix: String,
        /// The prefix's target.
        pub target: String,
        /// By default a stream, as the target defines it.
        pub mode: Option<SubscriptionMode>,
        /// The pause between samples.
        pub sample_interval: Option<GnmicDuration>,
        /// The longest that an unchanged value goes unsent.
        pub heartbeat_interval: Option<GnmicDuration>,
        /// Leaves out samples that have not changed.
        pub suppress_redundant: bool,
        /// Leaves out the first, whole state.
        pub updates_only: bool,
        /// By default the profile's.
        pub encoding: Option<Encoding>,
        /// The DSCP marking to ask for.
        pub qos: Option<i32>,
        /// How far below each path to go.
        pub depth: Option<i32>,
        /// Asks for earlier values.
        pub history: Option<History>,
        /// Subscriptions whose paths and modes share this one's stream.
        pub stream_subscriptions: Vec<String>,
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum SubscriptionMode {
    Once,
    Stream,
    #[serde(rename = "STREAM/SAMPLE")]
    Sample,
    #[serde(rename = "STREAM/ON_CHANGE")]
    OnChange,
    #[serde(rename = "STREAM/TARGET_DEFINED")]
    TargetDefined,
    Poll,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct History {
    /// The moment to read.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub snapshot: Option<Timestamp>,
    /// Where a range starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub start: Option<Timestamp>,
    /// Where it ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub end: Option<Timestamp>,
}

fn any_value(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-preserve-unknown-fields": true})
}

kind! { "Output", "outputs", "NoStatus", "Somewhere that events go.",
    pub struct OutputSpec {
        /// Its type.
        #[serde(rename = "type")]
        pub type_: OutputType,
        /// gnmic's keys for that type.
        #[serde(default)]
        #[schemars(schema_with = "any_value")]
        pub config: Value,
        /// For `prometheus`, the Service that is made for it.
        pub service: Option<ServiceConfig>,
        /// A Service that gives its address.
        pub service_ref: Option<ServiceRef>,
        /// Services that do.
        pub service_selector: Option<ServiceSelector>,
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OutputType {
    #[default]
    File,
    Kafka,
    Prometheus,
    PrometheusWrite,
    Nats,
    Jetstream,
    Influxdb,
    Tcp,
    Udp,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ServiceRef {
    /// Its name.
    pub name: String,
    /// By default the Output's.
    pub namespace: Option<String>,
    /// A number or a name; by default its first.
    pub port: Option<String>,
    /// The path that follows the port.
    pub url: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ServiceSelector {
    /// Their labels.
    pub match_labels: Labels,
    /// By default the Output's.
    pub namespace: Option<String>,
    /// A number or a name; by default each one's first.
    pub port: Option<String>,
    /// The path that follows the port.
    pub url: Option<String>,
}

kind! { "Input", "inputs", "NoStatus", "A queue that events come from.",
    pub struct InputSpec {
        /// Its type.
        #[serde(rename = "type")]
        pub type_: String,
        /// gnmic's keys for that type.
        #[serde(default)]
        #[schemars(schema_with = "any_value")]
        pub config: Value,
    }
}

kind! { "Processor", "processors", "NoStatus", "A change made to events.",
    pub struct ProcessorSpec {
        /// Its type.
        #[serde(rename = "type")]
        pub type_: String,
        /// gnmic's keys for that type.
        #[serde(default)]
        #[schemars(schema_with = "any_value")]
        pub config: Value,
    }
}
