//! A Cluster's certificates: asked of cert-manager where `issuerRef` names an Issuer, and otherwise
//! made here, from the CA in the Secret of that name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::gnmic::{ClusterSpec, ClusterTls};
use farside_api::{Kind, Object, ObjectRef, fingerprint, kinds};
use farside_cluster::{Cluster, SYSTEM_NAMESPACE, data_of, new_key};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};
use serde_json::{Value, json};
use time::{Duration, OffsetDateTime};
use tokio::sync::OnceCell;

use super::link::Tls;
use super::owner::Owner;
use crate::names::{CLUSTER_LABEL, Names, fitted};

const LIFETIME: Duration = Duration::days(90);
/// On a Secret that was made here: what it was made from, and in which third of its life.
const ISSUED: &str = "farside.dev/issued";
/// On a Secret of all pods' certificates: the uids of those that started with an older one.
const STALE: &str = "farside.dev/stale-pods";

fn of_cert_manager(name: &str) -> Kind {
    Kind::new("cert-manager.io/v1", name)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Api,
    Tunnel,
    Client,
}

impl Purpose {
    pub fn of(self, spec: &ClusterSpec) -> Option<&ClusterTls> {
        match self {
            Self::Api => spec.api.as_ref()?.tls.as_ref(),
            Self::Tunnel => spec.grpc_tunnel.as_ref()?.tls.as_ref(),
            Self::Client => spec.client_tls.as_ref(),
        }
    }

    pub fn wanted(spec: &ClusterSpec) -> impl Iterator<Item = (Self, &ClusterTls)> {
        [Self::Api, Self::Tunnel, Self::Client]
            .into_iter()
            .filter_map(|own| Some((own, own.of(spec)?)))
    }

    fn suffix(self) -> &'static str {
        ["tls", "tunnel-tls", "client-tls"][self as usize]
    }

    /// One Secret gathers those of all pods, and each mounts only its own keys from it.
    pub fn mounted_secret(self, names: &Names) -> String {
        format!("{}{}{}", names.stem(), if self == Self::Client { '-' } else { '.' }, self.suffix())
    }

    /// A certificate's common name, and its hosts.
    pub fn subject(self, names: &Names, pod: &str) -> (String, Vec<String>) {
        let own = if self == Self::Client {
            format!("{}.{}", names.cluster, names.namespace)
        } else {
            pod.into()
        };
        let of_pod =
            (self != Self::Client).then(|| names.host_names(&format!("{pod}.{}", names.stem())));
        let of_service =
            (self == Self::Tunnel).then(|| names.host_names(&fitted(&names.part("grpc-tunnel"))));
        (
            own.clone(),
            [own].into_iter().chain([of_pod, of_service].into_iter().flatten().flatten()).collect(),
        )
    }
}

/// How the operator proves itself to pods, in PEM.
#[derive(Clone)]
pub struct Identity {
    pub certificate: String,
    pub key: String,
    pub authority: String,
}

fn text(object: &Object, key: &str) -> Result<String, String> {
    data_of(object, key)
        .and_then(|own| String::from_utf8(own).ok())
        .filter(|own| !own.is_empty())
        .ok_or_else(|| format!("{} has no {key}", object.reference()))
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
        Ok(Self {
            certificate: params.signed_by(&key, issuer)?.pem(),
            key: key.serialize_pem(),
            authority,
        })
    }

    fn secret(&self, name: &ObjectRef, metadata: Value) -> Value {
        let [certificate, key, authority] =
            [&self.certificate, &self.key, &self.authority].map(|own| BASE64_STANDARD.encode(own));
        name.manifest(json!({"metadata": metadata, "type": "kubernetes.io/tls", "data": {"tls.crt": certificate, "tls.key": key, "ca.crt": authority}}))
    }

    /// Made once for the cluster. Its CA signs nothing else, so that key is not kept.
    async fn stored(api: &Cluster) -> anyhow::Result<Self> {
        let name = ObjectRef::new(kinds::SECRET, SYSTEM_NAMESPACE, "farside-telemetry");
        if let Some(found) = api.get(&name).await? {
            let read = |key| text(&found, key).map_err(anyhow::Error::msg);
            return Ok(Self {
                certificate: read("tls.crt")?,
                key: read("tls.key")?,
                authority: read("ca.crt")?,
            });
        }
        let (key, mut authority) = (new_key()?, params("farside-telemetry-ca", Vec::new())?);
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        let pem = authority.self_signed(&key)?.pem();
        let own = Self::issue(
            params("farside-operator", Vec::new())?,
            &Issuer::new(authority, key),
            pem,
        )?;
        api.create(&Object::from_value(own.secret(&name, json!({})))?).await?;
        Ok(own)
    }
}

#[derive(Default)]
pub(super) struct Certified {
    pub is_wanted: bool,
    pub tls: Option<Tls>,
    pub stale_pods: BTreeSet<String>,
}

enum Signer {
    CertManager(Arc<Object>),
    Secret(Arc<Object>),
}

impl Owner<'_> {
    async fn signer(&self, tls: &ClusterTls) -> Result<Signer, String> {
        let name = &tls.issuer_ref;
        match self.get(&self.near(of_cert_manager("Issuer"), name)).await? {
            Some(issuer) => Ok(Signer::CertManager(issuer)),
            None if tls.use_csi_driver => {
                Err(format!("useCSIDriver needs cert-manager, and its Issuer {name}"))
            }
            None => self.need(kinds::SECRET, name).await.map(Signer::Secret).map_err(|_| {
                format!(
                    "there is no Issuer {name}, and no Secret of that name with a CA; create one"
                )
            }),
        }
    }

    /// The watch may lag behind a write of our own, and a second one would restart a pod.
    async fn unless(
        &self,
        name: &ObjectRef,
        is_right: impl Fn(&Object) -> bool,
    ) -> Result<Result<Arc<Object>, Option<Object>>, String> {
        if let Some(found) = self.get(name).await?.filter(|own| is_right(own)) {
            return Ok(Ok(found));
        }
        Ok(match self.api.get(name).await.map_err(|error| error.to_string())? {
            Some(found) if is_right(&found) => Ok(found.into()),
            other => Err(other),
        })
    }

    /// Gives its Secret, once there is one.
    async fn certificate(
        &mut self,
        signer: &Signer,
        purpose: Purpose,
        pod: &str,
        name: &str,
    ) -> Result<Option<Arc<Object>>, String> {
        let ((common_name, hosts), secret) =
            (purpose.subject(self.names, pod), self.near(kinds::SECRET, name));
        let mut labels = json!({CLUSTER_LABEL: self.names.cluster});
        if purpose != Purpose::Api {
            labels["operator.gnmic.dev/cert-type"] =
                purpose.suffix().trim_end_matches("-tls").into();
        }
        let authority = match signer {
            Signer::Secret(authority) => authority,
            Signer::CertManager(issuer) => {
                let usages =
                    &["server auth", "client auth", "digital signature", "key encipherment"]
                        [usize::from(purpose == Purpose::Client)..];
                let mut spec = json!({"secretName": name, "secretTemplate": {"labels": labels}, "issuerRef": {"name": issuer.name(), "kind": "Issuer"}, "commonName": common_name, "dnsNames": hosts, "usages": usages});
                if purpose != Purpose::Client {
                    spec["secretTemplate"]["labels"]["operator.gnmic.dev/pod-name"] = pod.into();
                }
                self.put(
                    self.near(of_cert_manager("Certificate"), name)
                        .manifest(json!({"metadata": {"labels": labels}, "spec": spec})),
                )
                .await?;
                return Ok(self.get(&secret).await?.filter(|own| text(own, "tls.crt").is_ok()));
            }
        };
        let (pem, now) = (text(authority, "tls.crt")?, OffsetDateTime::now_utc());
        let source = fingerprint(&json!([pem, hosts]));
        let is_fresh = |own: &Object| {
            let time = own
                .annotation(ISSUED)
                .and_then(|own| own.strip_prefix(&source)?.trim().parse::<i64>().ok());
            time.is_some_and(|time| {
                now.unix_timestamp().saturating_sub(time) < (LIFETIME * 2u8 / 3u8).whole_seconds()
            })
        };
        if let Ok(found) = self.unless(&secret, is_fresh).await? {
            return Ok(Some(found));
        }
        let key = text(authority, "tls.key")?;
        let issue = || {
            let mut params = params(&common_name, hosts)?;
            (params.not_before, params.not_after) = (now - Duration::DAY, now + LIFETIME);
            Identity::issue(
                params,
                &Issuer::from_ca_cert_pem(&pem, KeyPair::from_pem(&key)?)?,
                pem.clone(),
            )
        };
        let own = issue().map_err(|error| {
            format!("{} is no CA that can sign: {error}", authority.reference())
        })?;
        let manifest = own.secret(&secret, json!({"labels": labels, "annotations": {ISSUED: format!("{source} {}", now.unix_timestamp())}}));
        self.put(manifest.clone()).await?;
        Ok(Object::from_value(manifest).ok().map(Arc::new))
    }

    /// Gives the uids of the pods whose certificate is no longer the one that they mounted.
    async fn gather(
        &mut self,
        purpose: Purpose,
        data: Value,
        pods: &BTreeMap<usize, Arc<Object>>,
    ) -> Result<Vec<String>, String> {
        let name = self.near(kinds::SECRET, &purpose.mounted_secret(self.names));
        let listed = |own: &Object| {
            own.annotation(STALE)
                .unwrap_or_default()
                .split(' ')
                .map(String::from)
                .collect::<Vec<_>>()
        };
        let before = match self.unless(&name, |own| own.body["data"] == data).await? {
            Ok(found) => return Ok(listed(&found)),
            Err(before) => before.unwrap_or_default(),
        };
        let is_stale = |pod: &&Arc<Object>| {
            let key = format!("{}.crt", pod.name());
            listed(&before).iter().any(|uid| uid == pod.uid())
                || before.body["data"]
                    .get(&key)
                    .is_some_and(|old| data.get(&key).is_some_and(|new| new != old))
        };
        let stale: Vec<_> =
            pods.values().filter(is_stale).map(|pod| pod.uid().to_owned()).collect();
        self.put(name.manifest(
            json!({"metadata": {"annotations": {STALE: stale.join(" ")}}, "data": data}),
        ))
        .await?;
        Ok(stale)
    }

    /// Fails until each of `size` pods has all that it mounts. `certified` keeps what was ready by then.
    pub async fn certify(
        &mut self,
        identity: &OnceCell<Identity>,
        size: usize,
        pods: &BTreeMap<usize, Arc<Object>>,
        certified: &mut Certified,
    ) -> Result<(), String> {
        let (names, mut kept, mut awaited) = (self.names, Vec::new(), Vec::new());
        for (purpose, tls) in Purpose::wanted(self.spec) {
            let (signer, mut roots, mut data) =
                (self.signer(tls).await?, BTreeSet::new(), json!({}));
            certified.is_wanted = true;
            if let Some(bundle) = tls.bundle() {
                roots.insert(text(&*self.need(kinds::CONFIG_MAP, bundle).await?, "ca.crt")?);
            }
            let holders: Vec<_> = match purpose {
                _ if tls.use_csi_driver => Vec::new(),
                Purpose::Client => vec![names.stem()],
                _ => (0..size).map(|at| names.part(at)).collect(),
            };
            for pod in &holders {
                let name = format!("{pod}-{}", purpose.suffix());
                match self.certificate(&signer, purpose, pod, &name).await? {
                    Some(secret) => {
                        roots.extend(text(&secret, "ca.crt"));
                        ["crt", "key"].iter().for_each(|part| {
                            data[format!("{pod}.{part}")] =
                                secret.body["data"][format!("tls.{part}")].clone()
                        });
                    }
                    None => awaited.push(name.clone()),
                }
                kept.push(name);
            }
            if purpose != Purpose::Client && !holders.is_empty() && awaited.is_empty() {
                certified.stale_pods.extend(self.gather(purpose, data, pods).await?);
                kept.push(purpose.mounted_secret(names));
            }
            if purpose == Purpose::Api {
                if let Signer::CertManager(issuer) = &signer
                    && let Some(secret) = issuer.text("/spec/ca/secretName")
                {
                    roots.insert(text(&*self.need(kinds::SECRET, secret).await?, "tls.crt")?);
                }
                let own = identity
                    .get_or_try_init(|| Identity::stored(self.api))
                    .await
                    .map_err(|error| format!("the operator's own certificate: {error}"))?;
                self.put(
                    self.near(kinds::CONFIG_MAP, &names.part("controller-ca"))
                        .manifest(json!({"data": {"ca.crt": own.authority}})),
                )
                .await?;
                certified.tls =
                    Some(Tls { identity: format!("{}\n{}", own.certificate, own.key), roots });
            }
        }
        if !awaited.is_empty() {
            return Err(format!(
                "waiting for cert-manager to issue {}",
                farside_api::some_of(&awaited, awaited.len())
            ));
        }
        // A pod that is on its way out may still mount them.
        if pods.values().all(|pod| {
            pod.items("/spec/volumes")
                .iter()
                .filter_map(|own| own["secret"]["secretName"].as_str())
                .all(|name| kept.iter().any(|own| own == name))
        }) {
            self.prune(&kinds::SECRET, &kept).await?;
            self.prune(&of_cert_manager("Certificate"), &kept).await?;
        }
        Ok(())
    }
}
