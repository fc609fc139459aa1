//! Provider: where a notification goes, and with what credentials.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::flux::{LocalRef, ProviderSpec, ProviderType, Reason};
use farside_api::{Error, Object, ObjectRef, Result, kinds, permanent, transient};
use farside_cluster::{
    Cluster, ClusterError, ObjectHandle, Observer, Reconciler, Requeue, run_controller,
};
use farside_fetch::{Fetcher, SourceSecrets, WebhookRequest};

use super::payload::Notification;
use super::signature::sign;
use super::{LastWarning, secret_text};
use crate::unsupported_fields::supported_spec;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Provider {
    spec: ProviderSpec,
    address: String,
    token: Option<String>,
    headers: Vec<(String, String)>,
    certificates: SourceSecrets,
    /// Of the Provider and its Secrets.
    pub version: String,
}

farside_api::views! {
    /// Slack's API answers 200 to what it refuses.
    struct SlackAnswer { ok: Option<bool>, error: String }
}

impl Provider {
    /// The inner error is a fault of its configuration.
    pub async fn read(
        hub: &Arc<Cluster>,
        observer: &Observer,
        namespace: &str,
        reference: &LocalRef,
    ) -> Result<Result<Self>, ClusterError> {
        let name = ObjectRef::new(kinds::PROVIDER, namespace, &reference.name);
        let missing = |name: &ObjectRef| Ok(Err(permanent!("{name} does not exist; create it")));
        let Some(object) = observer.get(hub, &name).await? else { return missing(&name) };
        let spec: ProviderSpec = match supported_spec(&object) {
            Ok(spec) => spec,
            Err(error) => return Ok(Err(permanent!("{name}: {error}"))),
        };
        let mut secrets = SourceSecrets::default();
        for (reference, secret) in [
            (&spec.secret_ref, &mut secrets.login),
            (&spec.cert_secret_ref, &mut secrets.certificates),
        ] {
            let Some(reference) = reference else { continue };
            let name = ObjectRef::new(kinds::SECRET, namespace, &reference.name);
            *secret = observer.get(hub, &name).await?;
            if secret.is_none() {
                return missing(&name);
            }
        }
        Ok(Self::new(&object, spec, secrets).map_err(|error| error.context(name)))
    }

    fn new(object: &Object, mut spec: ProviderSpec, secrets: SourceSecrets) -> Result<Self> {
        let text = |key| secret_text(secrets.login.as_ref()?, key);
        if text("proxy").is_some() {
            return Err(permanent!(
                "the key proxy in its Secret is not supported; set HTTPS_PROXY for Farside"
            ));
        }
        let address = text("address").or(spec.address.clone());
        let address =
            address.ok_or(permanent!("it has no address; give one in its spec or its Secret"))?;
        let given = farside_manifest::parse_as::<BTreeMap<String, String>>(
            text("headers").unwrap_or_default().as_bytes(),
        );
        let given = given.map_err(|_| {
            permanent!("headers in its Secret must be a YAML map of names to values")
        })?;
        let mut headers = Vec::from_iter(given.unwrap_or_default());
        let token = text("token");
        let login = text("username").zip(text("password"));
        let authorization = match (spec.type_, &token, login) {
            (ProviderType::GenericHmac, None, _) => {
                return Err(permanent!("generic-hmac needs a token in its Secret"));
            }
            (_, _, Some((user, password))) => {
                Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
            }
            (ProviderType::Slack | ProviderType::Alertmanager, Some(token), _) => {
                Some(format!("Bearer {token}"))
            }
            _ => None,
        };
        headers.extend(authorization.map(|value| ("authorization".into(), value)));
        spec.username = spec.username.filter(|name| !name.is_empty());
        let version = format!("{} {:?}", object.generation(), secrets.resource_versions());
        Ok(Self { spec, address, token, headers, certificates: secrets, version })
    }

    pub fn is_suspended(&self) -> bool {
        self.spec.suspend
    }

    /// An error is permanent if sending this notification again cannot help.
    pub async fn send(&self, fetcher: &Fetcher, notification: &Notification) -> Result<()> {
        let json =
            serde_json::to_vec(&notification.payload(&self.spec)).map_err(Error::permanent)?;
        let mut headers = self.headers.clone();
        headers.push(("gotk-component".into(), notification.reporting_controller.clone()));
        if let (ProviderType::GenericHmac, Some(token)) = (self.spec.type_, &self.token) {
            headers.push(("x-signature".into(), sign(token, &json)));
        }
        let timeout = self.spec.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
        let request = WebhookRequest { address: self.address.clone(), headers, json, timeout };
        let answer = fetcher.post(request, &self.certificates).await?;
        match serde_json::from_slice(&answer) {
            Ok(SlackAnswer { ok: Some(false), error })
                if self.spec.type_ == ProviderType::Slack =>
            {
                Err(transient!("Slack answered {error:.60}; check the channel and the token"))
            }
            _ => Ok(()),
        }
    }
}

/// Says at once what is wrong with a Provider, and not only when there is something to send.
pub(crate) async fn check_providers(hub: Arc<Cluster>) {
    let cluster = hub.clone();
    run_controller(hub, kinds::PROVIDER, move || {
        ProviderReconciler(cluster.clone(), LastWarning::default())
    })
    .await;
}

struct ProviderReconciler(Arc<Cluster>, LastWarning);

impl Reconciler for ProviderReconciler {
    async fn reconcile(
        &mut self,
        handle: &mut ObjectHandle,
        observer: &Observer,
    ) -> Result<Requeue, ClusterError> {
        let ObjectRef { namespace, name, .. } = handle.object().object_ref();
        match Provider::read(&self.0, observer, &namespace, &LocalRef { name }).await? {
            Ok(_) => self.1 = LastWarning::default(),
            Err(error) => self.1.report(handle, Reason::InvalidConfig, error.to_string()),
        }
        Ok(Requeue::OnChange)
    }
}
