//! GitRepository. Its artifact is the files of one commit, as a .tar.gz.

use std::time::Duration;

use farside_api::flux::{GitProvider, GitRepositorySpec, Reason, SourceStatus};
use farside_api::{Kind, kinds};
use farside_fetch::{GitClient, GitSelector, git_url};

use super::{Context, own_secrets, reconcile_artifact, verification};
use crate::controller::FluxReconciler;
use crate::error::{ReconcileResult, fetch_error, invalid_spec, stalled};

#[derive(Default)]
pub(crate) struct GitRepositoryReconciler;

impl FluxReconciler for GitRepositoryReconciler {
    type Spec = GitRepositorySpec;
    type Status = SourceStatus;
    const KIND: Kind = kinds::GIT_REPOSITORY;

    fn interval(spec: &Self::Spec) -> Duration {
        spec.interval.0
    }

    async fn reconcile(&mut self, ctx: &mut Context<'_>, spec: &Self::Spec) -> ReconcileResult {
        let failed = fetch_error(Reason::GitOperationFailed);
        let selector = GitSelector::new(&spec.reference).map_err(invalid_spec)?;
        if matches!(spec.provider, GitProvider::Aws | GitProvider::Azure) {
            let message = "the embedded engine does not support this spec.provider; use a token or an SSH key, or run Flux";
            return Err(stalled(Reason::UnsupportedField, message));
        }
        let url = git_url(&spec.url, spec.provider).map_err(failed)?;
        let secrets = own_secrets(ctx, &spec.secret_ref, &None).await?;
        let crate::Engine { fetcher, tools, .. } = ctx.engine;
        let client = GitClient::new(fetcher, &url, spec.provider, &secrets, &tools.scratch);
        let mut client = client.map_err(failed)?;
        let outcome = async {
            let (verifier, keys) = verification::git_verifier(ctx, spec.verify.as_ref()).await?;
            client.verifier = verifier;
            let fetch = async |stored| {
                client.fetch(&selector, spec.ignore.clone(), stored).await.map_err(failed)
            };
            reconcile_artifact(ctx, url.as_str(), &secrets, keys, spec.timeout, fetch).await
        };
        let outcome = outcome.await;
        verification::report(ctx, spec.verify.is_some(), &outcome);
        outcome
    }
}
