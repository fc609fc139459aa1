//! Helm's records in PostgreSQL, for a release that asks for it.

use std::net::SocketAddr;

use farside_api::Object;
use farside_api::flux::{
    HelmReleaseSpec, HelmReleaseStatus, Reason, ReleaseAddress, ReleaseState, SQL_STORAGE,
};
use farside_api::{ObjectRef, kinds};
use farside_cluster::helm_storage::Release;
use farside_cluster::{data_of, root_cause};
use tokio_postgres::NoTls;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::Pass;
use super::relay::connect_to_database;
use crate::halt::Halt;

pub(super) const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(30);

/// It is built from a Secret's separate keys: a whole connection string could name the hub's files.
pub(super) struct Database {
    secret: ObjectRef,
    pub secret_version: Option<String>,
    pub server: Server,
    name: String,
    user: String,
    pub password: String,
}

#[derive(Clone)]
pub(super) struct Server {
    pub host: String,
    pub port: u16,
    /// Absent if the Secret turns TLS off.
    pub tls: Option<ClientConfig>,
}

fn trusting(authority: &str) -> Result<ClientConfig, tokio_rustls::rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
    let tls = ClientConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
    Ok(tls
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

/// Records are not moved between storages, and an install over a running release could end in
/// its uninstall. A status has an inventory just when its records were in a database.
pub(super) fn check_storage(
    status: &HelmReleaseStatus,
    database: Option<&Database>,
    latest: Option<&Release>,
) -> Result<(), Halt> {
    let has_run = status.history.iter().any(|past| past.status == ReleaseState::Deployed);
    if has_run && latest.is_none() && database.is_some() != status.inventory.is_some() {
        let message = format!(
            "{SQL_STORAGE} cannot be added to or taken from a release that is installed; undo that"
        );
        return Err(Halt::Stalled(Reason::InvalidSpec, message));
    }
    Ok(())
}

/// A database tells releases apart by name alone, so two sites' would be taken for one.
pub(super) async fn check_alone(pass: &Pass<'_>, address: &ReleaseAddress) -> Result<(), Halt> {
    let own = &pass.object;
    let all = pass.engine.clusters.hub().list(&kinds::HELM_RELEASE, own.namespace(), "").await?;
    let age =
        |release: &Object| (release.metadata.creation_timestamp.clone(), release.name().to_owned());
    let is_rival = |other: &&Object| {
        age(other) < age(own)
            && other.annotation(SQL_STORAGE) == own.annotation(SQL_STORAGE)
            && other.spec::<HelmReleaseSpec>().is_ok_and(|spec| {
                let theirs = spec.address(&other.reference());
                (&theirs.name, &theirs.namespace) == (&address.name, &address.namespace)
            })
    };
    match all.iter().find(is_rival) {
        Some(rival) => Err(Halt::failed(
            Reason::StateError,
            format!(
                "{} keeps a release of this name in the same database; give each site its own",
                rival.reference()
            ),
        )),
        None => Ok(()),
    }
}

impl Database {
    pub async fn of(pass: &Pass<'_>) -> Result<Option<Self>, Halt> {
        let Some(name) = pass.object.annotation(SQL_STORAGE) else { return Ok(None) };
        let secret = ObjectRef::new(kinds::SECRET, pass.object.namespace(), name);
        let fault =
            |why: &str| Halt::Blocked(Reason::StateError, format!("{SQL_STORAGE}: {secret} {why}"));
        let found =
            pass.referred(&secret).await?.ok_or_else(|| fault("does not exist; create it"))?;
        let text =
            |key| Some(String::from_utf8_lossy(&data_of(&found, key)?).trim_end().to_owned());
        let [Some(host), Some(name), Some(user), Some(password)] =
            ["host", "database", "username", "password"].map(text)
        else {
            return Err(fault("needs the keys host, database, username and password"));
        };
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c))
        {
            return Err(fault("has a host that is neither a name nor an address"));
        }
        let port = text("port")
            .map_or(Ok(5432), |port| port.parse())
            .map_err(|_| fault("has a port that is not a number"))?;
        let tls = match (text("ca.crt"), text("sslmode").as_deref()) {
            (None, Some("disable")) => None,
            (Some(authority), None | Some("verify-full")) => {
                Some(trusting(&authority).map_err(|error| fault(&error.to_string()))?)
            }
            _ => return Err(fault("needs either ca.crt, or sslmode set to disable")),
        };
        let secret_version = found.metadata.resource_version.clone();
        Ok(Some(Self {
            secret: secret.clone(),
            secret_version,
            server: Server { host, port, tls },
            name,
            user,
            password,
        }))
    }

    pub fn helm_settings(&self, relay: SocketAddr) -> [(&'static str, String); 2] {
        let quoted = |text: &str| format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'"));
        let [name, user, password] =
            [&self.name, &self.user, &self.password].map(|text| quoted(text));
        let line = format!(
            "host={} port={} dbname={name} user={user} password={password} sslmode=disable",
            relay.ip(),
            relay.port()
        );
        [("HELM_DRIVER", "sql".into()), ("HELM_DRIVER_SQL_CONNECTION_STRING", line)]
    }

    fn failed(&self, why: impl std::fmt::Display) -> Halt {
        Halt::Failed(
            Reason::StateError,
            format!("cannot use Helm's records in the database of {}: {why}", self.secret),
        )
    }

    async fn query(
        &self,
        statement: &str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> Result<Vec<tokio_postgres::Row>, Halt> {
        let mut config = tokio_postgres::Config::new();
        config.dbname(&self.name).user(&self.user).password(&self.password);
        config.ssl_mode(SslMode::Disable);
        let ask = async |stream| {
            let (client, connection) = config.connect_raw(stream, NoTls).await?;
            let (rows, _) =
                tokio::join!(async move { client.query(statement, parameters).await }, connection);
            rows
        };
        let relayed = async {
            let (stream, relay) = connect_to_database(self.server.clone()).await?;
            match tokio::join!(ask(stream), relay) {
                (Err(error), Err(cause)) if error.as_db_error().is_none() => Err(cause),
                (rows, _) => Ok(rows),
            }
        };
        let reached = tokio::time::timeout(TIMEOUT, relayed).await;
        match reached.map_err(|_| self.failed("no answer"))?.map_err(|error| self.failed(error))? {
            // helm makes its tables when it first runs.
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(Vec::new()),
            rows => rows.map_err(|error| self.failed(root_cause(&error))),
        }
    }

    pub async fn latest(&self, address: &ReleaseAddress) -> Result<Option<Release>, Halt> {
        let statement = "SELECT body FROM releases_v1 WHERE owner = 'helm' AND namespace = $1 AND name = $2 ORDER BY version DESC LIMIT 1";
        let Some(row) = self.query(statement, &[&address.namespace, &address.name]).await?.pop()
        else {
            return Ok(None);
        };
        let release =
            row.try_get::<_, &str>(0).ok().and_then(|body| Release::decode(body.as_bytes()));
        release
            .map(Some)
            .ok_or_else(|| self.failed("the newest does not decode; restore or delete it"))
    }

    pub async fn mark_failed(&self, release: &mut Release, why: &str) -> Result<(), Halt> {
        let (body, at) = (
            release.encode_as_failed(why).map_err(|error| self.failed(error))?,
            release.snapshot(),
        );
        let statement = "UPDATE releases_v1 SET body = $1, status = 'failed' WHERE namespace = $2 AND name = $3 AND version = $4::bigint";
        self.query(statement, &[&body, &at.namespace, &at.name, &at.version]).await.map(drop)
    }
}
