//! `farside site token`.

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::site::{Mode, SiteSecret, SiteSpec};
use farside_api::{GoDuration, Object, ObjectRef, kinds};
use farside_artifacts::PublicKey;
use farside_cluster::data_value;
use farside_link::token::{EnrolmentConfig, Token};
use farside_link::{HttpProxy, HubAuthority, HubInfo};
use jiff::Timestamp;
use serde_json::json;

use crate::connection::Hub;
use crate::output::print;

/// For the hub to give a new site its key.
const SECRET_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The site's name
    site: String,
    #[command(flatten)]
    token_args: TokenArgs,
    #[command(flatten)]
    network: NetworkArgs,
    /// Revoke the token with this id, and print none
    #[arg(long, value_name = "ID", conflicts_with_all = TOKEN_FLAGS)]
    revoke: Option<String>,
    /// Revoke every token of the site so far, and print none
    #[arg(long, conflicts_with = "revoke", conflicts_with_all = TOKEN_FLAGS)]
    revoke_all: bool,
}

const TOKEN_FLAGS: [&str; 8] =
    ["format", "address", "gateway", "dns", "release_key", "valid_for", "hub_address", "proxy"];

#[derive(clap::Args)]
pub(super) struct TokenArgs {
    #[command(flatten)]
    enrolment: EnrolmentArgs,
    /// The form of a token
    #[arg(long, value_enum, default_value_t = Format::Bare)]
    format: Format,
    /// The public key that every Release of the node must be signed with [default: the one that signed the site's Release]
    #[arg(long, value_name = "FILE")]
    release_key: Option<PathBuf>,
}

#[derive(clap::Args)]
pub(super) struct NetworkArgs {
    /// The node's static address, in place of DHCP
    #[arg(long, value_name = "ADDRESS/PREFIX")]
    pub address: Option<ipnet::Ipv4Net>,
    /// The node's default gateway
    #[arg(long)]
    pub gateway: Option<Ipv4Addr>,
    /// A DNS server for the node; may repeat
    #[arg(long, value_name = "ADDRESS")]
    pub dns: Vec<IpAddr>,
}

/// How, and for how long, a token's bearer may come to the hub.
#[derive(clap::Args, Clone)]
pub(super) struct EnrolmentArgs {
    /// How long the token is valid
    #[arg(long, value_name = "DURATION", default_value = "24h")]
    valid_for: GoDuration,
    /// Where this site reaches the hub [default: the hub's --sites-address]
    #[arg(long, value_name = "HOST:PORT", value_parser = crate::flags::host_and_port)]
    hub_address: Option<String>,
    /// An HTTP proxy to dial through, as http://[USER:PASSWORD@]HOST:PORT
    #[arg(long, value_name = "URL")]
    proxy: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Bare,
    /// User data that writes /etc/vpm/user_data
    CloudInit,
    /// A property for a VMware machine
    Guestinfo,
}

/// The site's enrolment Secret, once the hub has made it.
async fn enrolment_secret(hub: &Hub, site: &Object) -> Result<Object> {
    let is_imported = site.spec::<SiteSpec>()?.mode == Mode::Imported;
    ensure!(!is_imported, "{} is imported, so it takes no nodes", site.object_ref());
    let name = SiteSecret::Enrolment.object_ref(&site.object_ref());
    let made = farside_node::until(|| async {
        let secret = hub.cluster.get(&name).await;
        secret.map(|found| found.filter(|found| found.is_owned_by(site))).transpose()
    });
    let found = tokio::time::timeout(SECRET_TIMEOUT, made).await;
    let show = hub.command(format_args!("site show {}", site.name()));
    Ok(found.map_err(|_| anyhow!("the hub has not made {name}; {show} may say why"))??)
}

/// `complete` adds what only a managed node needs.
pub(super) async fn mint(
    hub: &Hub,
    site: &Object,
    args: EnrolmentArgs,
    complete: impl FnOnce(&mut EnrolmentConfig),
) -> Result<Token> {
    let info = HubInfo::read(&hub.cluster).await?;
    let key = data_value(&enrolment_secret(hub, site).await?, "key");
    let mut enrolment = EnrolmentConfig {
        site: site.name().into(),
        tenant: site.namespace().into(),
        endpoint: args.hub_address.unwrap_or(info.sites_address),
        ca_hash: HubAuthority::ca_hash(&info.authority)?,
        // Not parsed by clap, which would print a password along with its complaint.
        proxy: args.proxy.map(HttpProxy::try_from).transpose().map_err(|why| anyhow!(why))?,
        release_key: None,
        address: None,
        gateway: None,
        dns: Vec::new(),
    };
    complete(&mut enrolment);
    let now = Timestamp::now();
    Token::mint(enrolment, &key.unwrap_or_default(), now, now.checked_add(args.valid_for.0)?)
}

pub(super) fn announce(token: &Token) {
    eprintln!("Token {} is valid until {:.0}", token.claims.id, token.claims.expires);
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    let site = hub.site(&args.site).await?;
    if args.revoke.is_some() || args.revoke_all {
        return revoke(hub, &site, args.revoke).await;
    }
    if let Some((address, gateway)) = args.network.address.zip(args.network.gateway) {
        ensure!(address.contains(&gateway), "the gateway {gateway} is not within {address}");
    }
    let (text, token) = args.token_args.render(hub, &site, args.network).await?;
    announce(&token);
    print(&text)
}

impl TokenArgs {
    pub fn is_default(&self) -> bool {
        let EnrolmentArgs { valid_for, hub_address, proxy } = &self.enrolment;
        matches!(self.format, Format::Bare)
            && (hub_address, proxy, &self.release_key) == (&None, &None, &None)
            && valid_for.0 == Duration::from_secs(24 * 3600)
    }

    pub fn extension(&self) -> &str {
        match self.format {
            Format::Bare => "token",
            Format::CloudInit => "user-data",
            Format::Guestinfo => "guestinfo",
        }
    }

    /// A new token for a managed site, in the form that is asked for.
    pub async fn render(
        &self,
        hub: &Hub,
        site: &Object,
        network: NetworkArgs,
    ) -> Result<(String, Token)> {
        let release_key = match (&self.release_key, SiteSpec::effective(site)?) {
            (_, SiteSpec { mode: Mode::Attached, .. }) => anyhow::bail!(
                "{} is attached; {} prints its token",
                site.object_ref(),
                hub.command(format_args!("site attach {}", site.name()))
            ),
            (Some(file), _) => {
                let text = std::fs::read_to_string(file).map_err(anyhow::Error::from);
                let key =
                    text.and_then(|text| PublicKey::try_from(text).map_err(|why| anyhow!(why)));
                Some(key.with_context(|| format!("cannot use {}", file.display()))?)
            }
            (None, SiteSpec { mode: Mode::Imported, .. }) => None,
            (None, SiteSpec { release, .. }) => {
                let name = release.context("the site names no Release yet; give --release-key")?;
                let name = ObjectRef::new(kinds::RELEASE, "", &name);
                let release = hub.cluster.get(&name).await.ok().flatten();
                let release = release.with_context(|| {
                    format!("cannot read {name}; give its key with --release-key")
                })?;
                Some(PublicKey::from_release(release.name(), &release.body["spec"])?)
            }
        };
        let complete = |enrolment: &mut EnrolmentConfig| {
            (enrolment.release_key, enrolment.address, enrolment.gateway, enrolment.dns) =
                (release_key, network.address, network.gateway, network.dns);
        };
        let minted = mint(hub, site, self.enrolment.clone(), complete).await?;
        let token = minted.expose();
        let text = match self.format {
            Format::Bare => token.into(),
            Format::CloudInit => format!(
                "#cloud-config\nwrite_files:\n  - path: /etc/vpm/user_data\n    owner: root\n    permissions: \"0600\"\n    content: |\n      token: {token}"
            ),
            Format::Guestinfo => format!("guestinfo.farside.token = \"{token}\""),
        };
        Ok((text, minted))
    }
}

async fn revoke(hub: &Hub, site: &Object, id: Option<String>) -> Result<()> {
    let secret = enrolment_secret(hub, site).await?;
    let revoked =
        String::from_utf8_lossy(&data_value(&secret, "revoked").unwrap_or_default()).into_owned();
    let (data, what) = match id {
        Some(id) => {
            let is_id =
                id.len() == 12 && id.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'));
            ensure!(is_id, "a token's id is the 12 hex digits that were printed with it");
            let revoked = BASE64_STANDARD.encode(format!("{revoked}{id}\n"));
            (json!({"revoked": revoked}), format!("The token {id} is"))
        }
        None => (
            json!({"key": BASE64_STANDARD.encode(farside_link::random_hex(32)), "revoked": null}),
            "All its tokens are".into(),
        ),
    };
    let patch =
        json!({"metadata": {"resourceVersion": secret.metadata.resource_version}, "data": data});
    hub.cluster.merge_patch(&secret.object_ref(), &patch).await?;
    print(&format!("{what} revoked; nodes that have enrolled stay"))
}
