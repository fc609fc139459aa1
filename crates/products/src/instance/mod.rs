//! The controller of a ProductInstance.
//!
//! A change goes through `gates`, and is then stored in the `record`. What runs is always made to
//! agree with that, so a change that is halted or refused leaves the product kept as it was.

mod catalogue;
mod gates;
mod parts;
mod record;
mod remove;

use std::sync::Arc;
use std::time::Duration;

use farside_api::product::{ComponentSpec, ProductInstanceSpec, ProductInstanceStatus};
use farside_api::{Condition, Object};
use farside_cluster::{Cluster, ClusterError, Errand, Next, Observer, Reconciler, Subject};
use tokio::time::Instant;

use self::record::Record;
use crate::crds::Bundle;
use crate::discovery::Survey;

use crate::standing::{Availability, Short, Standing, availability, available};
use crate::{Depot, Jobs, Operator, Recipe};

const FINALIZER: &str = "farside.dev/product";
/// For what no watch tells of.
const RETRY: Duration = Duration::from_secs(15);

pub(crate) struct Keeper {
    operator: Arc<Operator>,
    memory: Memory,
}

#[derive(Default)]
struct Memory {
    /// As it is stored.
    record: Option<Record>,
    /// With its Product's uid.
    recipe: Option<(String, Arc<Recipe>)>,
    pull: Errand<Result<(), String>>,
    survey: Errand<Survey>,
    bundle: Errand<Result<Arc<Bundle>, String>>,
    installer: Errand<Result<(), String>>,
    /// The run whose outcomes were last logged, by when the next is due.
    logged: Option<Instant>,
}

struct Pass<'a> {
    operator: &'a Operator,
    cluster: &'a Arc<Cluster>,
    observer: &'a Observer,
    memory: &'a mut Memory,
    instance: &'a Object,
    spec: &'a ProductInstanceSpec,
    status: ProductInstanceStatus,
    record: Record,
    /// The parts that are to come, for the status of a product that has none yet.
    planned: Vec<ComponentSpec>,
    /// Each of these stays as it was unless the pass gets that far.
    discovery: Vec<Condition>,
    installer: Option<Availability>,
    labeler: Option<Availability>,
    due: Option<Instant>,
}

impl Keeper {
    pub fn new(operator: Arc<Operator>) -> Self {
        Self { operator, memory: Memory::default() }
    }
}

impl Reconciler for Keeper {
    async fn pass(
        &mut self,
        subject: &mut Subject,
        observer: &Observer,
    ) -> Result<Next, ClusterError> {
        if subject.object().is_deleting() && !subject.has_finalizer(FINALIZER) {
            return Ok(Next::OnChange);
        }
        subject.set_finalizer(FINALIZER, true).await?;
        let (instance, cluster) = (subject.object().clone(), self.operator.clusters.hub());
        let decoded = instance
            .spec::<ProductInstanceSpec>()
            .map_err(|error| Short::Refused(error.to_string()));
        let status: ProductInstanceStatus = instance.status().unwrap_or_default();
        let earlier = |type_| status.conditions.get(type_).map(availability);
        let record = match &self.memory.record {
            _ if instance.is_deleting() => Record::default(),
            Some(record) => record.clone(),
            None => self.memory.record.insert(Record::read(cluster, &instance).await?).clone(),
        };
        let mut pass = Pass {
            operator: &self.operator,
            cluster,
            observer,
            memory: &mut self.memory,
            instance: &instance,
            spec: &decoded.clone().unwrap_or_default(),
            record,
            planned: Vec::new(),
            discovery: status
                .conditions
                .iter()
                .filter(|own| own.type_.starts_with("EnvDiscovery"))
                .cloned()
                .collect(),
            installer: earlier("CRDInstallerAvailable"),
            labeler: earlier("NodeLabelerAvailable"),
            status,
            due: None,
        };
        let standing = if instance.is_deleting() {
            let Err(short) = pass.remove().await else {
                subject.set_finalizer(FINALIZER, false).await?;
                return Ok(Next::OnChange);
            };
            pass.wake_at(Some(Instant::now() + RETRY));
            let available =
                Err(Short::Waiting(format!("it is being removed: {}", short.message())));
            Standing { reconciled: Err(short), available, rest: Ok(()), more: Vec::new() }
        } else {
            let reconciled = match decoded {
                Ok(_) => pass.advance().await,
                Err(short) => Err(short),
            };
            pass.keep(reconciled).await
        };
        pass.status.observed_generation = instance.generation();
        standing.write(&mut pass.status.conditions, instance.generation());
        subject.write_status(&pass.status).await?;
        Ok(pass.due.map_or(Next::OnChange, Next::At))
    }
}

/// One message for each part that is not available. A failure counts for more than a wait.
fn roll_up(parts: &[(String, Availability)]) -> Result<(), Short> {
    let mut short: Vec<_> =
        parts.iter().filter_map(|(title, state)| Some((title, state.as_ref().err()?))).collect();
    short.sort_by_key(|(_, short)| matches!(short, Short::Waiting(_)));
    let message = short
        .iter()
        .map(|(title, short)| format!("{title}: {}", short.message()))
        .collect::<Vec<_>>()
        .join(". ");
    match short.first() {
        None => Ok(()),
        Some((_, Short::Waiting(_))) => Err(Short::Waiting(message)),
        Some(_) => Err(Short::Failed(message)),
    }
}

impl Pass<'_> {
    fn wake_at(&mut self, time: Option<Instant>) {
        self.due = self.due.into_iter().chain(time).min();
    }

    fn is_trusted(&self) -> bool {
        self.operator.clusters.trust().covers(self.instance.namespace())
    }

    fn depot(&self) -> Depot {
        let (fetch, cluster) = (self.operator.fetch.clone(), self.cluster.clone());
        Depot {
            fetch,
            cluster,
            namespace: self.instance.namespace().into(),
            registry: self.spec.registry.clone(),
        }
    }

    /// Ready for a new run, with the last one's gone.
    fn jobs(&self, purpose: &str) -> impl Future<Output = Result<Jobs, String>> + use<> {
        let purpose = format!("{purpose}-{}", self.instance.uid());
        let jobs = Jobs::prepare(self.cluster.clone(), self.operator.image.clone(), purpose);
        async move {
            let jobs = jobs.await?;
            jobs.clear().await.map(|()| jobs)
        }
    }

    async fn save(&mut self) -> Result<(), Short> {
        if self.memory.record.as_ref() != Some(&self.record) {
            self.record.write(self.cluster, self.instance).await?;
            self.memory.record = Some(self.record.clone());
        }
        Ok(())
    }

    /// Makes what runs agree with the stored record, and says how it stands.
    async fn keep(&mut self, reconciled: Result<(), Short>) -> Standing {
        let reconciled = self.save().await.and(reconciled);
        let delivered = self.memory.record.as_ref().and_then(|record| record.delivered.clone());
        let unstarted = || Err(Short::Waiting("it has not been started".into()));
        let mut parts = vec![
            ("CRDInstaller".to_owned(), self.installer.take().unwrap_or_else(unstarted)),
            ("NodeLabeler".to_owned(), self.labeler.take().unwrap_or_else(unstarted)),
        ];
        let (mut rest, mut written) = (Ok(()), Ok(()));
        match &delivered {
            Some(delivered) => (written, rest) = self.keep_parts(delivered, &mut parts).await,
            None => parts.extend(self.planned.iter().map(|own| (own.title.clone(), unstarted()))),
        }
        let reconciled = written.and(reconciled);
        if reconciled.is_err() || rest.is_err() {
            self.wake_at(Some(Instant::now() + RETRY));
        }
        self.status.version = delivered.as_ref().map(|own| own.version.clone());
        let whole = match (&delivered, &reconciled, &parts[0].1) {
            // The cluster is at fault, and no part has failed.
            (None, Err(Short::Failed(why)), Ok(_) | Err(Short::Waiting(_))) => {
                Err(Short::Waiting(why.clone()))
            }
            (None, Err(short), _) => Err(short.clone()),
            _ => roll_up(&parts),
        };
        let note = reconciled
            .as_ref()
            .err()
            .map(|short| format!(", and a change is held back: {}", short.message()));
        let said =
            format!("{} components are available{}", parts.len() - 2, note.unwrap_or_default());
        let more =
            parts.iter().map(|(title, state)| available(&format!("{title}Available"), state));
        let more = std::mem::take(&mut self.discovery).into_iter().chain(more).collect();
        Standing { reconciled, available: whole.map(|()| said), rest, more }
    }
}
