//! Receiver: checks its spec and its token, and publishes the path of its webhook.

use std::time::Duration;

use farside_api::flux::{Reason, ReceiverSpec, ReceiverStatus, ReceiverType};
use farside_api::{Kind, Object, ObjectRef, kinds, sha256_hex};
use farside_cluster::data_value;

use super::{FLUX_KINDS, resolve, secret_text};
use crate::context::Context;
use crate::controller::FluxReconciler;
use crate::error::{Outcome, ReconcileResult, blocked, invalid_spec};

pub(super) const TOKEN: &str = "token";

/// The same as Flux's, so that a handover changes no sender.
pub(super) fn webhook_path(receiver: &Object, secret: &Object) -> Option<String> {
    secret_text(secret, TOKEN)?;
    let token = data_value(secret, TOKEN)?;
    let input = [&token, receiver.name().as_bytes(), receiver.namespace().as_bytes()].concat();
    Some(format!("/hook/{}", sha256_hex(&input)))
}

#[derive(Default)]
pub(crate) struct ReceiverReconciler;

impl FluxReconciler for ReceiverReconciler {
    type Spec = ReceiverSpec;
    type Status = ReceiverStatus;
    const KIND: Kind = kinds::RECEIVER;

    /// The Secret is watched.
    fn interval(_: &Self::Spec) -> Duration {
        Duration::ZERO
    }

    async fn reconcile(
        &mut self,
        ctx: &mut Context<'_, Self::Status>,
        spec: &Self::Spec,
    ) -> ReconcileResult {
        ctx.status.webhook_path = None;
        for resource in &spec.resources {
            let resolved = resolve(&ctx.engine.clusters, &ctx.object, resource, &FLUX_KINDS);
            resolved.map_err(|error| invalid_spec(error.context("spec.resources")))?;
            if resource.name == "*" && resource.match_labels.is_empty() {
                return Err(invalid_spec("spec.resources: the name * needs matchLabels; add them"));
            }
        }
        let has_events = matches!(
            spec.type_,
            ReceiverType::Github | ReceiverType::Gitlab | ReceiverType::Bitbucket
        );
        if !has_events && !spec.events.is_empty() {
            return Err(invalid_spec("spec.events is for github, gitlab and bitbucket; remove it"));
        }
        let name = ObjectRef::new(kinds::SECRET, ctx.object.namespace(), &spec.secret_ref.name);
        let path =
            ctx.get_referenced(&name).await?.and_then(|secret| webhook_path(&ctx.object, &secret));
        let missing = format!("{name} does not exist, or has no {TOKEN}; create it with one");
        ctx.status.webhook_path = Some(path.ok_or(blocked(Reason::TokenNotFound, missing))?);
        let deaf = "nothing listens for webhooks; start Farside with --receiver-listen";
        let port = ctx.engine.receiver_port.ok_or(blocked(Reason::InvalidConfig, deaf))?;
        // For some senders the path is the password, and messages go into the log.
        ctx.mark_ready(
            Reason::Succeeded,
            &format!("listening on port {port}, at status.webhookPath"),
        );
        Ok(Outcome::Done)
    }
}
