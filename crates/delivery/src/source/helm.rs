//! HelmRepository. Its artifact is the compacted index.

use std::time::Duration;

use farside_api::flux::{HelmRepositorySpec, HelmRepositoryType, Reason, SourceStatus};
use farside_api::{Kind, kinds, sha256_hex};
use farside_fetch::local::run_blocking;
use farside_fetch::{ChartRepository, Fetched, HttpClient, http_url, index};

use super::{Context, own_secrets, reconcile_artifact};
use crate::controller::FluxReconciler;
use crate::error::{Outcome, ReconcileResult, fetch_error, retryable};

#[derive(Default)]
pub(crate) struct HelmRepositoryReconciler;

impl FluxReconciler for HelmRepositoryReconciler {
    type Spec = HelmRepositorySpec;
    type Status = SourceStatus;
    const KIND: Kind = kinds::HELM_REPOSITORY;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.map_or(Duration::from_secs(60), |interval| interval.0)
    }

    async fn reconcile(&mut self, ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        let failed = fetch_error(Reason::Failed);
        let fetcher = &ctx.engine.fetcher;
        let secrets = own_secrets(ctx, &spec.secret_ref, &spec.cert_secret_ref).await?;
        if spec.type_ == HelmRepositoryType::Oci {
            ChartRepository::new(fetcher, &secrets, spec, "chart").map_err(failed)?;
            ctx.status.artifact = None;
            let message = "a registry has no index; its charts are fetched as they are needed";
            ctx.mark_ready(Reason::Succeeded, message);
            return Ok(Outcome::Idle);
        }
        let url = &http_url(&spec.url).map_err(failed)?;
        let client = HttpClient::new(fetcher, url.clone(), &secrets).map_err(failed)?;
        let fetch = |stored: Option<String>| async move {
            let index = client.get("index.yaml").await.map_err(failed)?;
            let revision = format!("sha256:{}", sha256_hex(&index));
            if stored.as_ref() == Some(&revision) {
                return Ok(Fetched { revision, content: None });
            }
            let content = run_blocking(move || index::compact(&index)).await.map_err(|error| {
                retryable(Reason::IndexationFailed, format!("its index.yaml: {error}"))
            })?;
            Ok(Fetched { revision, content: Some(content) })
        };
        reconcile_artifact(ctx, url.as_str(), &secrets, None, spec.timeout, fetch).await
    }
}
