//! A Cluster's certificates: asked of cert-manager where `issuerRef` names an Issuer, and otherwise
//! made here, from the CA in the Secret of that name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use farside_api::gnmic::{ClusterSpec, ClusterTls};
use farside_api::{Kind, Object, ObjectRef, Result, fingerprint, kinds, permanent, transient};
use farside_cluster::{Cluster, SYSTEM_NAMESPACE, data_value, new_key};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};
use serde_json::json;
use time::{Duration, OffsetDateTime};
use tokio::sync::OnceCell;

use super::connection::ClientTls;
use super::owned::OwnedObjects;
use crate::decode::{PodSpecView, data_text};
use crate::names::{ClusterNames, to_dns_label};

const LIFETIME: Duration = Duration::days(90);
/// On a Secret that was made here: what it was made from, and in which third of its life.
const ISSUED: &str = "farside.dev/issued";
/// On a Secret of all pods' certificates: the uids of those that started with an older one.
const STALE_PODS: &str = "farside.dev/stale-pods";

fn cert_manager_kind(name: &str) -> Kind {
    Kind::new("cert-manager.io/v1", name)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum TlsPurpose {
    Api,
    Tunnel,
    Client,
}

impl TlsPurpose {
    pub fn tls(self, spec: &ClusterSpec) -> Option<&ClusterTls> {
        match self {
            Self::Api => spec.api.as_ref()?.tls.as_ref(),
            Self::Tunnel => spec.grpc_tunnel.as_ref()?.tls.as_ref(),
            Self::Client => spec.client_tls.as_ref(),
        }
    }

    pub fn enabled(spec: &ClusterSpec) -> impl Iterator<Item = (Self, &ClusterTls)> {
        let purposes = [Self::Api, Self::Tunnel, Self::Client].into_iter();
        purposes.filter_map(|purpose| Some((purpose, purpose.tls(spec)?)))
    }

    fn suffix(self) -> &'static str {
        ["tls", "tunnel-tls", "client-tls"][self as usize]
    }

    /// One Secret gathers those of all pods, and each mounts only its own keys from it.
    pub fn mounted_secret(self, names: &ClusterNames) -> String {
        let separator = if self == Self::Client { '-' } else { '.' };
        format!("{}{separator}{}", names.base_name(), self.suffix())
    }

    /// A certificate's common name, and its hosts.
    pub fn subject(self, names: &ClusterNames, pod: &str) -> (String, Vec<String>) {
        if self == Self::Client {
            let name = format!("{}.{}", names.cluster, names.namespace);
            return (name.clone(), vec![name]);
        }
        let mut hosts = vec![pod.to_owned()];
        hosts.extend(names.host_names(&format!("{pod}.{}", names.base_name())));
        if self == Self::Tunnel {
            hosts.extend(names.host_names(&to_dns_label(&names.with_suffix("grpc-tunnel"))));
        }
        (pod.into(), hosts)
    }
}

/// How the operator proves itself to pods, in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
    pub authority: String,
}

fn params(name: &str, hosts: Vec<String>) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

impl Identity {
    fn issue(
        mut params: CertificateParams,
        issuer: &Issuer<KeyPair>,
        authority: String,
    ) -> Result<Self, rcgen::Error> {
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = new_key()?;
        let certificate = params.signed_by(&key, issuer)?.pem();
        Ok(Self { certificate, key: key.serialize_pem(), authority })
    }

    fn secret(&self, metadata: ObjectMeta) -> Secret {
        let data =
            [("tls.crt", &self.certificate), ("tls.key", &self.key), ("ca.crt", &self.authority)];
        let data = Some(data.map(|(key, pem)| (key.into(), ByteString(pem.clone().into()))).into());
        Secret { metadata, type_: Some("kubernetes.io/tls".into()), data, ..Default::default() }
    }

    /// Made once for the cluster. Its CA signs nothing else, so that key is not kept.
    async fn load_or_create(api: &Cluster) -> anyhow::Result<Self> {
        let name = ObjectRef::new(kinds::SECRET, SYSTEM_NAMESPACE, "farside-telemetry");
        if let Some(found) = api.get(&name).await? {
            let [certificate, key, ca] =
                ["tls.crt", "tls.key", "ca.crt"].map(|key| data_text(&found, key));
            return Ok(Self { certificate: certificate?, key: key?, authority: ca? });
        }
        let key = new_key()?;
        let mut authority = params("farside-telemetry-ca", Vec::new())?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let pem = authority.self_signed(&key)?.pem();
        let issuer = Issuer::new(authority, key);
        let identity = Self::issue(params("farside-operator", Vec::new())?, &issuer, pem)?;
        api.create(&identity.secret(name.metadata())).await?;
        Ok(identity)
    }
}

#[derive(Default)]
pub(super) struct CertificateState {
    pub uses_tls: bool,
    pub tls: Option<ClientTls>,
    pub stale_pods: BTreeSet<String>,
}

farside_api::views! {
    struct IssuerSpecView { ca: CaIssuerView }
    struct CaIssuerView { secret_name: Option<String> }
}

enum CertificateIssuer {
    CertManager(Arc<Object>),
    Secret(Arc<Object>),
}

impl OwnedObjects<'_> {
    async fn issuer(&self, tls: &ClusterTls) -> Result<CertificateIssuer> {
        let name = &tls.issuer_ref;
        match self.get(&self.names.object_ref(cert_manager_kind("Issuer"), name)).await? {
            Some(issuer) => Ok(CertificateIssuer::CertManager(issuer)),
            None if tls.use_csi_driver => {
                Err(permanent!("useCSIDriver needs cert-manager, and its Issuer {name}"))
            }
            None if let Ok(secret) = self.require(kinds::SECRET, name).await => {
                Ok(CertificateIssuer::Secret(secret))
            }
            None => Err(permanent!(
                "there is no Issuer {name}, and no Secret of that name with a CA; create one"
            )),
        }
    }

    /// The watch may lag behind a write of our own, and a second one would restart a pod.
    async fn get_confirmed(
        &self,
        name: &ObjectRef,
        is_current: impl Fn(&Object) -> bool,
    ) -> Result<Option<Arc<Object>>> {
        match self.get(name).await? {
            Some(cached) if is_current(&cached) => Ok(Some(cached)),
            _ => Ok(self.api.get(name).await?.map(Arc::new)),
        }
    }

    /// Gives its Secret, once there is one.
    async fn certificate(
        &mut self,
        issuer: &CertificateIssuer,
        purpose: TlsPurpose,
        pod: &str,
        name: &str,
    ) -> Result<Option<Arc<Object>>> {
        let (common_name, hosts) = purpose.subject(self.names, pod);
        let secret = self.names.object_ref(kinds::SECRET, name);
        let mut labels = self.names.selector();
        if purpose != TlsPurpose::Api {
            let type_ = purpose.suffix().trim_end_matches("-tls");
            labels.insert("operator.gnmic.dev/cert-type".into(), type_.into());
        }
        let authority = match issuer {
            CertificateIssuer::Secret(authority) => authority,
            CertificateIssuer::CertManager(issuer) => {
                let usages =
                    &["server auth", "client auth", "digital signature", "key encipherment"]
                        [usize::from(purpose == TlsPurpose::Client)..];
                let mut spec = json!({"secretName": name, "secretTemplate": {"labels": labels}, "issuerRef": {"name": issuer.name(), "kind": "Issuer"}, "commonName": common_name, "dnsNames": hosts, "usages": usages});
                if purpose != TlsPurpose::Client {
                    spec["secretTemplate"]["labels"]["operator.gnmic.dev/pod-name"] = pod.into();
                }
                let certificate = self.names.object_ref(cert_manager_kind("Certificate"), name);
                let body = json!({"metadata": {"labels": labels}, "spec": spec});
                self.apply(certificate.manifest(body)).await?;
                let found = self.get(&secret).await?;
                return Ok(found.filter(|secret| data_text(secret, "tls.crt").is_ok()));
            }
        };
        let pem = data_text(authority, "tls.crt")?;
        let now = OffsetDateTime::now_utc();
        let source = fingerprint(&json!([pem, hosts]));
        let renew_after = (LIFETIME * 2u8 / 3u8).whole_seconds();
        let is_fresh = |secret: &Object| {
            let issued = secret.annotation(ISSUED).and_then(|text| text.strip_prefix(&source));
            let issued = issued.and_then(|time| time.trim().parse().ok());
            issued.is_some_and(|time| now.unix_timestamp().saturating_sub(time) < renew_after)
        };
        let found = self.get_confirmed(&secret, is_fresh).await?;
        if found.as_deref().is_some_and(is_fresh) {
            return Ok(found);
        }
        let key = data_text(authority, "tls.key")?;
        let issue = || {
            let mut params = params(&common_name, hosts)?;
            params.not_before = now - Duration::DAY;
            params.not_after = now + LIFETIME;
            let issuer = Issuer::from_ca_cert_pem(&pem, KeyPair::from_pem(&key)?)?;
            Identity::issue(params, &issuer, pem.clone())
        };
        let identity = issue().map_err(|error| {
            permanent!("{} is no CA that can sign: {error}", authority.object_ref())
        })?;
        let annotations =
            Some([(ISSUED.into(), format!("{source} {}", now.unix_timestamp()))].into());
        let secret =
            identity.secret(ObjectMeta { labels: Some(labels), annotations, ..secret.metadata() });
        self.apply(&secret).await?;
        Ok(Object::from_value(json!(secret)).ok().map(Arc::new))
    }

    /// Gives the uids of the pods whose certificate is no longer the one that they mounted.
    async fn merge_pod_secrets(
        &mut self,
        purpose: TlsPurpose,
        data: BTreeMap<String, ByteString>,
        pods: &BTreeMap<usize, Arc<Object>>,
    ) -> Result<Vec<String>> {
        let name = self.names.object_ref(kinds::SECRET, &purpose.mounted_secret(self.names));
        let data_of = |secret: &Object| secret.parse::<Secret>().ok()?.data;
        let is_current = |secret: &Object| data_of(secret).as_ref() == Some(&data);
        let before = self.get_confirmed(&name, is_current).await?.unwrap_or_default();
        let listed = || before.annotation(STALE_PODS).unwrap_or_default().split(' ');
        let old_data = data_of(&before).unwrap_or_default();
        if old_data == data {
            return Ok(listed().map(String::from).collect());
        }
        let is_stale = |pod: &&Arc<Object>| {
            let key = format!("{}.crt", pod.name());
            listed().any(|uid| uid == pod.uid())
                || old_data.get(&key).zip(data.get(&key)).is_some_and(|(old, new)| old != new)
        };
        let stale = Vec::from_iter(pods.values().filter(is_stale).map(|pod| pod.uid().to_owned()));
        let annotations = Some([(STALE_PODS.into(), stale.join(" "))].into());
        let metadata = ObjectMeta { annotations, ..name.metadata() };
        self.apply(Secret { metadata, data: Some(data), ..Default::default() }).await?;
        Ok(stale)
    }

    /// Fails until each of `size` pods has all that it mounts. `certificates` keeps what was ready by then.
    pub async fn reconcile_certificates(
        &mut self,
        identity: &OnceCell<Identity>,
        size: usize,
        pods: &BTreeMap<usize, Arc<Object>>,
        certificates: &mut CertificateState,
    ) -> Result<()> {
        let names = self.names;
        let mut kept = Vec::new();
        let mut awaited = Vec::new();
        for (purpose, tls) in TlsPurpose::enabled(self.spec) {
            let issuer = self.issuer(tls).await?;
            let mut roots = BTreeSet::new();
            let mut data = BTreeMap::new();
            certificates.uses_tls = true;
            if let Some(bundle) = tls.bundle() {
                roots
                    .insert(data_text(&*self.require(kinds::CONFIG_MAP, bundle).await?, "ca.crt")?);
            }
            let subjects: Vec<_> = match purpose {
                _ if tls.use_csi_driver => Vec::new(),
                TlsPurpose::Client => vec![names.base_name()],
                _ => (0..size).map(|index| names.with_suffix(index)).collect(),
            };
            for pod in &subjects {
                let name = format!("{pod}-{}", purpose.suffix());
                match self.certificate(&issuer, purpose, pod, &name).await? {
                    Some(secret) => {
                        roots.extend(data_text(&secret, "ca.crt"));
                        for extension in ["crt", "key"] {
                            let pem = data_value(&secret, &format!("tls.{extension}"));
                            let key = format!("{pod}.{extension}");
                            data.extend(pem.map(|pem| (key, ByteString(pem))));
                        }
                    }
                    None => awaited.push(name.clone()),
                }
                kept.push(name);
            }
            if purpose != TlsPurpose::Client && !subjects.is_empty() && awaited.is_empty() {
                certificates.stale_pods.extend(self.merge_pod_secrets(purpose, data, pods).await?);
                kept.push(purpose.mounted_secret(names));
            }
            if purpose == TlsPurpose::Api {
                if let CertificateIssuer::CertManager(issuer) = &issuer
                    && let Some(name) = issuer.spec_view::<IssuerSpecView>().ca.secret_name
                {
                    let ca = self.require(kinds::SECRET, &name).await?;
                    roots.insert(data_text(&ca, "tls.crt")?);
                }
                let stored = identity.get_or_try_init(|| Identity::load_or_create(self.api)).await;
                let Identity { certificate, key, authority } = stored
                    .map_err(|error| transient!("the operator's own certificate: {error}"))?;
                self.apply_config_map("controller-ca", "ca.crt", authority.clone()).await?;
                certificates.tls =
                    Some(ClientTls { identity: format!("{certificate}\n{key}"), roots });
            }
        }
        if !awaited.is_empty() {
            let awaited = farside_api::abbreviated_list(&awaited, awaited.len());
            return Err(transient!("waiting for cert-manager to issue {awaited}"));
        }
        // A pod that is on its way out may still mount them.
        let volumes = pods.values().flat_map(|pod| pod.spec_view::<PodSpecView>().volumes);
        if volumes.filter_map(|volume| volume.secret?.secret_name).all(|name| kept.contains(&name))
        {
            self.prune(&kinds::SECRET, &kept).await?;
            self.prune(&cert_manager_kind("Certificate"), &kept).await?;
        }
        Ok(())
    }
}
