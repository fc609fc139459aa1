//! Alert: sends the cluster's Events that it selects, in order, and tries each until it arrives.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use farside_api::flux::{AlertSpec, Reason, Severity};
use farside_api::{Error, Kind, Object, ObjectRef, Result, kinds, permanent};
use farside_cluster::{
    Backoff, ClusterError, Clusters, ObjectHandle, Observer, Reconciler, Requeue, run_controller,
};
use farside_fetch::Fetcher;
use regex::RegexSet;
use serde_json::json;
use tokio::time::Instant;

use super::cursor::{self, Cursor};
use super::payload::Notification;
use super::provider::Provider;
use super::{FLUX_KINDS, LastWarning, resolve};
use crate::unsupported_fields::supported_spec;

const FARSIDE_KINDS: [Kind; 8] = [
    kinds::ROLLOUT,
    kinds::APP_SET,
    kinds::APP,
    kinds::APP_PACKAGE,
    kinds::SITE,
    kinds::NF_DEPLOYMENT,
    kinds::PRODUCT_INSTANCE,
    kinds::COMPONENT,
];
/// As in Flux, the same message about an object is sent only once in this time.
const REPEAT_INTERVAL: Duration = Duration::from_secs(300);
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(60));

/// Runs until dropped. Where Flux runs, it sends the Events of its own kinds, and this sends the rest.
pub async fn run_alerts(clusters: Arc<Clusters>, covers_flux: bool) {
    let fetcher = Arc::new(Fetcher::default());
    let hub = clusters.hub().clone();
    let new = move || AlertReconciler {
        clusters: clusters.clone(),
        fetcher: fetcher.clone(),
        covers_flux,
        cursor: None,
        sent: HashMap::new(),
        retry: None,
        backoff: BACKOFF,
        warning: LastWarning::default(),
    };
    run_controller(hub, kinds::ALERT, new).await;
}

struct AlertReconciler {
    clusters: Arc<Clusters>,
    fetcher: Arc<Fetcher>,
    covers_flux: bool,
    cursor: Option<Cursor>,
    /// When each recent message was sent, by its object.
    sent: HashMap<(ObjectRef, String), Instant>,
    /// When to try again, unless the Provider changes first from this version.
    retry: Option<(Instant, String)>,
    backoff: Backoff,
    warning: LastWarning,
}

/// An Alert's spec, checked.
struct Filter {
    spec: AlertSpec,
    /// One for each of `eventSources`. `None` for those that are Flux's to send.
    sources: Vec<Option<ObjectRef>>,
    included: RegexSet,
    excluded: RegexSet,
}

impl Filter {
    fn allows(&self, notification: &Notification) -> bool {
        let message = &notification.message;
        (self.spec.event_severity == Severity::Info || notification.severity == Severity::Error)
            && (self.included.is_empty() || self.included.is_match(message))
            && !self.excluded.is_match(message)
    }
}

impl Reconciler for AlertReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let alert = handle.object().clone();
        let stored = Cursor::of_alert(&alert);
        let mut cursor = self.cursor.unwrap_or(stored);
        let outcome = match self.filter(handle) {
            Ok(Some(filter)) => self.send_new(handle, observer, &filter, &mut cursor).await,
            Ok(None) => return Ok(Requeue::OnChange),
            Err(error) => {
                self.warning.report(handle, Reason::InvalidConfig, error.to_string());
                return Ok(Requeue::OnChange);
            }
        };
        self.cursor = Some(cursor);
        let (has_moved, requeue) = outcome?;
        if has_moved {
            let patch =
                json!({"metadata": {"annotations": {cursor::ANNOTATION: cursor.to_string()}}});
            self.clusters.hub().merge_patch(&alert.object_ref(), &patch).await?;
        }
        Ok(requeue)
    }
}

impl AlertReconciler {
    /// `None` if there is nothing for Farside to send. A source that is refused keeps no other silent.
    fn filter(&mut self, handle: &ObjectHandle) -> Result<Option<Filter>> {
        let alert = handle.object();
        let spec: AlertSpec = supported_spec(alert).map_err(Error::permanent)?;
        let all_kinds = [&FLUX_KINDS[..], &FARSIDE_KINDS].concat();
        let mut refusals = Vec::new();
        let sources = spec.event_sources.iter().map(|source| {
            let is_ours =
                self.covers_flux || FARSIDE_KINDS.iter().any(|kind| kind.name == source.kind);
            let resolved = is_ours.then(|| resolve(&self.clusters, alert, source, &all_kinds))?;
            resolved
                .map_err(|error| refusals.push(error.context("spec.eventSources").to_string()))
                .ok()
        });
        let sources = Vec::from_iter(sources);
        if !refusals.is_empty() {
            self.warning.report(handle, Reason::InvalidConfig, refusals.join("; "));
        }
        let patterns = |field, list| {
            RegexSet::new(list).map_err(|_| {
                permanent!("spec.{field} has an entry that is not a regular expression; correct it")
            })
        };
        let included = patterns("inclusionList", &spec.inclusion_list)?;
        let excluded = patterns("exclusionList", &spec.exclusion_list)?;
        Ok(sources.iter().any(Option::is_some).then_some(Filter {
            spec,
            sources,
            included,
            excluded,
        }))
    }

    /// Tells whether the cursor has passed an Event that this Alert selects.
    async fn send_new(
        &mut self,
        handle: &ObjectHandle,
        observer: &Observer,
        filter: &Filter,
        cursor: &mut Cursor,
    ) -> Result<(bool, Requeue), ClusterError> {
        let hub = self.clusters.hub().clone();
        let alert = handle.object();
        let provider =
            Provider::read(&hub, observer, alert.namespace(), &filter.spec.provider_ref).await?;
        let version = provider.as_ref().map_or("", |provider| &provider.version);
        if let Some((at, _)) =
            self.retry.as_ref().filter(|(at, tried)| *at > Instant::now() && tried == version)
        {
            return Ok((false, Requeue::At(*at)));
        }
        // One watch, as only that gives one order.
        let is_local =
            filter.sources.iter().flatten().all(|source| source.namespace == alert.namespace());
        let events = observer
            .list(&hub, &kinds::EVENT, if is_local { alert.namespace() } else { "" }, "")
            .await?;
        let mut new = Vec::from_iter(
            events
                .iter()
                .map(|event| (Notification::cursor_of(event), event))
                .filter(|(at, _)| cursor.is_before(*at)),
        );
        new.sort_by_key(|(at, _)| at.version);
        let provider = match &provider {
            Ok(provider) => provider,
            Err(error) => {
                self.warning.report(handle, Reason::InvalidConfig, error.to_string());
                return Ok((false, Requeue::OnChange));
            }
        };
        self.sent.retain(|_, at| at.elapsed() < REPEAT_INTERVAL);
        let mut has_moved = false;
        for (at, event) in new {
            if let Some(notification) = self.select(observer, filter, event).await? {
                let key = (notification.object_ref(), notification.message.clone());
                if !filter.spec.suspend && !provider.is_suspended() && !self.sent.contains_key(&key)
                {
                    let outcome = provider.send(&self.fetcher, &notification).await;
                    if let Err(error) = &outcome {
                        let message = format!("cannot send the Event of {}: {error}", key.0);
                        self.warning.report(handle, Reason::NotificationDispatchFailed, message);
                    }
                    if outcome.is_err_and(|error| !error.is_permanent()) {
                        let at = Instant::now() + self.backoff.next_delay();
                        self.retry = Some((at, version.into()));
                        return Ok((has_moved, Requeue::At(at)));
                    }
                    self.backoff.reset();
                    self.sent.insert(key, Instant::now());
                }
                has_moved = true;
            }
            cursor.advance(at);
        }
        Ok((has_moved, Requeue::OnChange))
    }

    async fn select(
        &self,
        observer: &Observer,
        filter: &Filter,
        event: &Object,
    ) -> Result<Option<Notification>, ClusterError> {
        let Some(mut notification) =
            Notification::from_event(event).filter(|found| filter.allows(found))
        else {
            return Ok(None);
        };
        let name = notification.object_ref();
        for (selector, source) in filter.spec.event_sources.iter().zip(&filter.sources) {
            let is_named = |source: &&ObjectRef| {
                source.kind.is(&name.kind)
                    && source.namespace == name.namespace
                    && selector.matches_name(&name.name)
            };
            let Some(source) = source.as_ref().filter(is_named) else { continue };
            let name = ObjectRef { kind: source.kind.clone(), ..name.clone() };
            let object = observer.get(self.clusters.hub(), &name).await?.unwrap_or_default();
            if selector.matches_labels(&object) {
                notification.add_metadata(&object, &filter.spec);
                return Ok(Some(notification));
            }
        }
        Ok(None)
    }
}
