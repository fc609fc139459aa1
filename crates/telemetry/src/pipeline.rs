//! The one writer of a Pipeline's status, from what its Cluster's controller reports.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use farside_api::gnmic::{self, PipelineStatus};
use farside_api::{Condition, ObjectRef, READY, Truth};
use farside_cluster::{ClusterError, Next, Observer, Reconciler, Signal, Subject};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::plan::Resolved;
use crate::{Operator, sum_up};

const RESOLVED: &str = "ResourcesResolved";

#[derive(Clone, Default, PartialEq)]
pub(crate) struct Report {
    pub resolved: Resolved,
    /// What its collectors refuse, or fail at.
    pub faults: Vec<String>,
    /// Why no pod has it, or no target has answered yet.
    pub waits: Option<String>,
    /// Why every one of its targets fails.
    pub silence: Option<String>,
}

/// By Cluster, and then by Pipeline.
#[derive(Default)]
pub(crate) struct Reports(Mutex<HashMap<ObjectRef, BTreeMap<String, Report>>>, Signal);

impl Reports {
    pub fn publish(&self, cluster: ObjectRef, reports: BTreeMap<String, Report>) {
        let mut all = self.0.lock();
        let before = if reports.is_empty() {
            all.remove(&cluster)
        } else {
            all.insert(cluster.clone(), reports)
        };
        if before.as_ref() != all.get(&cluster) {
            self.1.raise();
        }
    }
}

pub(crate) struct Keeper(pub Arc<Operator>);

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        let (pipeline, Operator { clusters, reports, .. }) = (subject.object().clone(), &*self.0);
        let cluster = ObjectRef::new(
            gnmic::CLUSTER,
            pipeline.namespace(),
            pipeline.text("/spec/clusterRef").unwrap_or_default(),
        );
        observer.follow(&reports.1);
        let report =
            reports.0.lock().get(&cluster).and_then(|all| all.get(pipeline.name())).cloned();
        let report = report.filter(|own| {
            (own.resolved.uid.as_str(), own.resolved.generation)
                == (pipeline.uid(), pipeline.generation())
        });
        let unusable = observer
            .get(clusters.hub(), &cluster)
            .await?
            .filter(|own| !own.is_deleting())
            .map(|own| crate::cluster::spec_of(&own).err());
        let (word, reason, message, problems) = match (&report, unusable) {
            _ if pipeline.at("/spec/enabled").is_none_or(|own| *own == false) => {
                ("Disabled", "PipelineDisabled", "spec.enabled is not true".into(), None)
            }
            (_, None) => {
                let why = format!("Cluster/{} does not exist", cluster.name);
                ("Error", "ClusterNotFound", why.clone(), Some(why))
            }
            (_, Some(Some(why))) => {
                ("Error", "ClusterInvalid", format!("Cluster/{}: {why}", cluster.name), None)
            }
            // Its conditions go on naming the generation that they describe.
            (None, _) => return Ok(Next::OnChange),
            (Some(Report { resolved, faults, waits, silence }), _) => {
                let problems = sum_up(&resolved.problems);
                let (word, reason, message) = match waits {
                    _ if resolved.lacks_tunnel => {
                        ("Error", "ClusterMissingTunnel", problems.clone())
                    }
                    _ if !faults.is_empty() => (
                        "Error",
                        "CollectorFailed",
                        sum_up(&[&faults[..], &resolved.problems].concat()),
                    ),
                    _ if !problems.is_empty() => {
                        ("Incomplete", "PipelineIncomplete", problems.clone())
                    }
                    _ if let Some(why) = silence => ("Error", "TargetsFailed", why.clone()),
                    Some(why) => ("Pending", "Progressing", why.clone()),
                    None if resolved.status.targets_count
                        + resolved.status.inputs_count
                        + resolved.status.tunnel_target_policies_count
                        == 0 =>
                    {
                        (
                            "Incomplete",
                            "PipelineIncomplete",
                            "it picks no target, policy or input".into(),
                        )
                    }
                    None => ("Active", "PipelineReady", "its collectors have it".into()),
                };
                (word, reason, message, Some(problems))
            }
        };
        let counts = report
            .filter(|_| problems.is_some() && reason != "ClusterNotFound")
            .map(|own| own.resolved.status)
            .unwrap_or_default();
        let mut status =
            PipelineStatus { status: word.into(), conditions: pipeline.conditions(), ..counts };
        let truth = |holds| if holds { Truth::True } else { Truth::False };
        status.conditions.set(
            Condition::new(READY, truth(word == "Active"), reason, message),
            pipeline.generation(),
            Timestamp::now(),
        );
        match problems {
            Some(why) => {
                let reason = if why.is_empty() { RESOLVED } else { "ResourcesMissing" };
                status.conditions.set(
                    Condition::new(RESOLVED, truth(why.is_empty()), reason, why),
                    pipeline.generation(),
                    Timestamp::now(),
                );
            }
            None => status.conditions.remove(RESOLVED),
        }
        subject.write_status(&status).await?;
        Ok(Next::OnChange)
    }
}
