//! etcd's membership, through the JSON gateway of this node's own member.
//!
//! A node joins as a learner, which has no vote, and is promoted once it has caught up. So a join
//! that stops half way cannot cost the cluster its quorum.

mod snapshots;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use farside_cluster::innermost_error;
use reqwest::{Certificate, Client, Identity};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::snapshots::{newest_snapshot, restore};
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
    pub fn initial(host: &Host, ports: Ports) -> Self {
        let initial_cluster = format!("{}={}", host.name, peer_url(host, ports));
        Self { initial_cluster, founds: true, votes: true }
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

/// The fields that we read, of any response.
#[derive(Default, Deserialize)]
struct Response {
    members: Option<Vec<Member>>,
    /// Why the request failed.
    message: Option<String>,
}

pub struct Etcd {
    client: Client,
    ports: Ports,
}

impl Etcd {
    pub fn local(pki: &Pki, ports: Ports) -> Result<Self> {
        let read = |file| std::fs::read(file).context("etcd has no certificate yet");
        let mut pem = read(pki.certificate(Component::EtcdClient))?;
        pem.extend(read(pki.key(Component::EtcdClient))?);
        let authority = Certificate::from_pem(&std::fs::read(pki.ca_file(ETCD_CA))?)?;
        let client = Client::builder().no_proxy().tls_certs_only([authority]);
        let client = client.identity(Identity::from_pem(&pem)?);
        Ok(Self { client: client.timeout(Duration::from_secs(10)).build()?, ports })
    }

    async fn call_member_api(&self, verb: &str, request: Value) -> Result<Response> {
        self.post(&format!("cluster/member/{verb}"), &format!("{verb} a member"), request).await
    }

    /// Discards all history before a revision.
    pub async fn compact(&self, revision: u128) -> Result<()> {
        let request = json!({"revision": revision.to_string()});
        self.post("kv/compaction", "compact", request).await.map(drop)
    }

    async fn post(&self, method: &str, action: &str, request: Value) -> Result<Response> {
        let url = format!("https://127.0.0.1:{}/v3/{method}", self.ports.etcd);
        let unreachable =
            |error: reqwest::Error| anyhow!("etcd does not answer: {}", innermost_error(&error));
        let response =
            self.client.post(url).body(request.to_string()).send().await.map_err(unreachable)?;
        let is_success = response.status().is_success();
        let body = response.bytes().await.map_err(unreachable)?;
        let response: Response = serde_json::from_slice(&body).unwrap_or_default();
        let cause = response.message.as_deref().unwrap_or("it gave no reason");
        ensure!(is_success, "etcd cannot {action} yet: {cause}");
        Ok(response)
    }

    async fn members(&self) -> Result<Vec<Member>> {
        self.call_member_api("list", json!({})).await?.members.context("etcd listed no members")
    }

    pub async fn check_up(&self) -> Result<()> {
        self.members().await.map(drop)
    }

    /// Adds `host` as a learner, or tries to promote it. Its node calls this until it is a voter.
    pub async fn add_or_promote(&self, host: &Host) -> Result<Membership> {
        let url = peer_url(host, self.ports);
        let mut members = self.members().await?;
        let votes = match members.iter().find(|member| member.peer_urls.contains(&url)) {
            None => {
                let learner = json!({"peerURLs": [url], "isLearner": true});
                let added = self.call_member_api("add", learner).await?;
                members = added.members.context("etcd listed no members")?;
                false
            }
            Some(Member { name, .. }) if !name.is_empty() && *name != host.name => bail!(
                "the etcd member {name} has this address; remove that node with `farside site remove-node`"
            ),
            Some(member) if !member.is_learner => true,
            Some(member) if member.name.is_empty() => false,
            Some(member) => self.call_member_api("promote", json!({"ID": member.id})).await.is_ok(),
        };
        let entry = |member: &Member| {
            let name = if member.peer_urls.contains(&url) { &host.name } else { &member.name };
            format!("{name}={}", member.peer_urls.join(","))
        };
        let initial_cluster = members.iter().map(entry).collect::<Vec<_>>().join(",");
        Ok(Membership { initial_cluster, founds: false, votes })
    }

    /// Removes the member of `host`. One that never started is known only by its address, which
    /// `is_reused` says that another node has since taken.
    pub async fn remove_member(&self, host: &Host, is_reused: bool) -> Result<()> {
        for member in self.members().await? {
            let never_started =
                member.name.is_empty() && member.peer_urls.contains(&peer_url(host, self.ports));
            if member.name == host.name || (never_started && !is_reused) {
                self.call_member_api("remove", json!({"ID": member.id})).await?;
            }
        }
        Ok(())
    }
}
