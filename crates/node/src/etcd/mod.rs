//! etcd's membership, through the JSON gateway of this node's own member.
//!
//! A node joins as a learner, which has no vote, and is promoted once it has caught up. So a join
//! that stops half way cannot cost the cluster its quorum.

mod snapshots;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use farside_cluster::root_cause;
use reqwest::{Certificate, Client, Identity};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::snapshots::{newest_backup, restore};
use crate::pki::ETCD_CA;
use crate::{Component, Host, Pki, Ports};

/// How a node's etcd starts. etcd reads the first two only while it has no data.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Membership {
    pub(crate) initial_cluster: String,
    pub(crate) founds: bool,
    pub votes: bool,
}

pub(crate) fn peer_url(host: &Host, ports: Ports) -> String {
    format!("https://{}:{}", host.address, ports.etcd_peer)
}

impl Membership {
    pub fn founding(host: &Host, ports: Ports) -> Self {
        Self {
            initial_cluster: format!("{}={}", host.name, peer_url(host, ports)),
            founds: true,
            votes: true,
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Member {
    #[serde(rename = "ID")]
    id: String,
    /// Empty until it has started.
    name: String,
    #[serde(rename = "peerURLs")]
    peer_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    is_learner: bool,
}

pub struct Etcd {
    client: Client,
    ports: Ports,
}

impl Etcd {
    pub fn local(pki: &Pki, ports: Ports) -> Result<Self> {
        let own = [pki.certificate(Component::EtcdClient), pki.key(Component::EtcdClient)]
            .map(std::fs::read);
        let own = own
            .into_iter()
            .collect::<Result<Vec<_>, _>>()
            .context("etcd has no certificate yet")?
            .concat();
        let authority = Certificate::from_pem(&std::fs::read(pki.authority(ETCD_CA))?)?;
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only([authority])
            .identity(Identity::from_pem(&own)?);
        Ok(Self { client: client.timeout(Duration::from_secs(10)).build()?, ports })
    }

    async fn call(&self, verb: &str, request: Value) -> Result<Value> {
        self.ask(&format!("cluster/member/{verb}"), &format!("{verb} a member"), request).await
    }

    /// Forgets all history before a revision.
    pub async fn compact(&self, revision: u128) -> Result<()> {
        self.ask("kv/compaction", "compact", json!({"revision": revision.to_string()}))
            .await
            .map(drop)
    }

    async fn ask(&self, method: &str, what: &str, request: Value) -> Result<Value> {
        let url = format!("https://127.0.0.1:{}/v3/{method}", self.ports.etcd);
        let silent =
            |error: reqwest::Error| anyhow!("etcd does not answer: {}", root_cause(&error));
        let response =
            self.client.post(url).body(request.to_string()).send().await.map_err(silent)?;
        let is_done = response.status().is_success();
        let answer: Value =
            serde_json::from_slice(&response.bytes().await.map_err(silent)?).unwrap_or_default();
        if !is_done {
            bail!(
                "etcd cannot {what} yet: {}",
                answer["message"].as_str().unwrap_or("it gave no reason")
            );
        }
        Ok(answer)
    }

    async fn members(&self) -> Result<Vec<Member>> {
        Ok(Vec::deserialize(&self.call("list", json!({})).await?["members"])?)
    }

    pub async fn is_up(&self) -> Result<()> {
        self.members().await.map(drop)
    }

    /// Takes `host` one step on its way in. Its node calls this until it votes.
    pub async fn admit(&self, host: &Host) -> Result<Membership> {
        let (url, mut members) = (peer_url(host, self.ports), self.members().await?);
        let votes = match members.iter().find(|member| member.peer_urls.contains(&url)) {
            None => {
                members = Vec::deserialize(
                    &self.call("add", json!({"peerURLs": [url], "isLearner": true})).await?["members"],
                )?;
                false
            }
            Some(own) if !own.name.is_empty() && own.name != host.name => {
                bail!(
                    "the etcd member {} has this address; remove that node with `farside site remove-node`",
                    own.name
                )
            }
            Some(own) => {
                !own.is_learner
                    || (!own.name.is_empty()
                        && self.call("promote", json!({"ID": own.id})).await.is_ok())
            }
        };
        let entry = |member: &Member| {
            let name = if member.peer_urls.contains(&url) { &host.name } else { &member.name };
            format!("{name}={}", member.peer_urls.join(","))
        };
        Ok(Membership {
            initial_cluster: members.iter().map(entry).collect::<Vec<_>>().join(","),
            founds: false,
            votes,
        })
    }

    /// Removes the member of `host`. One that never started is known only by its address, which
    /// `is_reused` says that another node has since taken.
    pub async fn expel(&self, host: &Host, is_reused: bool) -> Result<()> {
        for member in self.members().await? {
            let never_started =
                member.name.is_empty() && member.peer_urls.contains(&peer_url(host, self.ports));
            if member.name == host.name || (never_started && !is_reused) {
                self.call("remove", json!({"ID": member.id})).await?;
            }
        }
        Ok(())
    }
}
