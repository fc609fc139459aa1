//! What a hub tells every user about itself, and the addresses of its proxy.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{ObjectRef, kinds};
use farside_cluster::{Cluster, SYSTEM_NAMESPACE};
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::protocol::{DOMAIN, HUB_NAME, Report};

/// The data of a ConfigMap.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HubInfo {
    /// The host and port that nodes dial.
    pub sites_address: String,
    /// The host and port of the proxy.
    pub proxy_address: String,
    #[serde(rename = "ca.crt")]
    pub authority: String,
}

/// The last report of each node of a site, by name. A node with no tunnel has none.
type NodeReports = std::collections::BTreeMap<String, Option<Report>>;

pub async fn node_reports(proxy: &Cluster, site: &ObjectRef) -> Result<NodeReports> {
    let request = axum::http::Request::get(format!("/nodes/{}/{}", site.namespace, site.name));
    Ok(proxy.send(proxy.client().request(request.body(Vec::new())?)).await?)
}

impl HubInfo {
    pub fn name() -> ObjectRef {
        ObjectRef::new(kinds::CONFIG_MAP, SYSTEM_NAMESPACE, "farside-hub")
    }

    /// For a user, who may reach the proxy at another address, such as a forwarded port.
    pub async fn read(hub: &Cluster) -> Result<Self> {
        let name = Self::name();
        let map = hub.get(&name).await?.and_then(|map| map.parse::<ConfigMap>().ok());
        let found = map.and_then(|map| Self::deserialize(json!(map.data)).ok());
        let missing = || format!("there is no {name}; start `farside hub` on this cluster");
        let info = found.with_context(missing)?;
        let address = std::env::var("FARSIDE_PROXY_ADDRESS").ok().filter(|text| !text.is_empty());
        Ok(Self { proxy_address: address.unwrap_or(info.proxy_address), ..info })
    }

    /// The proxy itself, with the credentials of `hub`.
    pub fn proxy(&self, hub: &Cluster) -> Result<std::sync::Arc<Cluster>> {
        let name = format!("the hub's proxy at {}", self.proxy_address);
        Ok(Cluster::connect(name, self.config(hub, None)?)?)
    }

    /// The client config for a site, or for the proxy itself, with the credentials of `hub`.
    pub fn config(&self, hub: &Cluster, site: Option<&ObjectRef>) -> Result<kube::Config> {
        use tokio_rustls::rustls::pki_types::CertificateDer;
        use tokio_rustls::rustls::pki_types::pem::PemObject;
        let mut config = hub.config().clone();
        config.cluster_url = self.url(site).parse()?;
        config.root_cert =
            Some(vec![CertificateDer::from_pem_slice(self.authority.as_bytes())?.to_vec()]);
        (config.root_cert_file, config.accept_invalid_certs) = (None, false);
        config.tls_server_name = Some(HUB_NAME.into());
        Ok(config)
    }

    fn url(&self, site: Option<&ObjectRef>) -> String {
        let path = site.map(|site| format!("/sites/{}/{}", site.namespace, site.name));
        format!("https://{}{}", self.proxy_address, path.unwrap_or_default())
    }

    /// A kubeconfig that leads `user` to a site.
    ///
    /// It names the site twice. kubectl keeps its cache by path, and drops that path from
    /// `get --raw`, which the TLS name then makes up for.
    pub fn kubeconfig(&self, site: &ObjectRef, user: &Value) -> Value {
        let ObjectRef { namespace, name, .. } = site;
        let cluster = json!({
            "server": self.url(Some(site)),
            "tls-server-name": format!("{name}.{namespace}.{DOMAIN}"),
            "certificate-authority-data": BASE64_STANDARD.encode(&self.authority),
        });
        farside_cluster::single_context(name, &cluster, user)
    }
}
