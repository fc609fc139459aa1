//! Helm's records in PostgreSQL, for a release that asks for it.

use std::net::SocketAddr;

use farside_api::flux::{
    HelmReleaseSpec, HelmReleaseStatus, Reason, ReleaseAddress, ReleaseState, SQL_STORAGE, Snapshot,
};
use farside_api::{Object, ObjectRef, kinds};
use farside_cluster::helm_storage::{Release, StoredRevision, record_name};
use farside_cluster::{data_value, innermost_error};
use tokio_postgres::NoTls;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};

use super::Context;
use super::relay::database::{Server, TIMEOUT, connect};
use crate::error::{ReconcileError, ReconcileResult, blocked, invalid_spec, retryable};

/// It is built from a Secret's separate keys: a whole connection string could name the hub's files.
pub(super) struct SqlStorage {
    secret: ObjectRef,
    pub secret_version: Option<String>,
    pub server: Server,
    name: String,
    user: String,
    pub password: String,
}

fn tls_config(ca_bundle: &str) -> Result<ClientConfig, tokio_rustls::rustls::Error> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(ca_bundle.as_bytes()).flatten());
    let tls = ClientConfig::builder_with_provider(crypto::aws_lc_rs::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions()?;
    Ok(tls.with_root_certificates(roots).with_no_client_auth())
}

/// Records are not moved between storages, and an install over a running release could end in
/// its uninstall. A status has an inventory just when its records were in a database.
pub(super) fn check_storage(
    status: &HelmReleaseStatus,
    database: Option<&SqlStorage>,
    latest: Option<&Release>,
) -> ReconcileResult<()> {
    let has_run = status.history.iter().any(|past| past.status == ReleaseState::Deployed);
    if has_run && latest.is_none() && database.is_some() != status.inventory.is_some() {
        let message = format!(
            "{SQL_STORAGE} cannot be added to or taken from a release that is installed; undo that"
        );
        return Err(invalid_spec(message));
    }
    Ok(())
}

/// A database tells releases apart by name alone, so two sites' would be taken for one.
pub(super) async fn check_name_is_unique(
    ctx: &Context<'_>,
    address: &ReleaseAddress,
) -> ReconcileResult<()> {
    let this = &ctx.object;
    let all = ctx.hub().list(&kinds::HELM_RELEASE, this.namespace(), "").await?;
    let age =
        |release: &Object| (release.metadata.creation_timestamp.clone(), release.name().to_owned());
    let is_conflicting = |other: &&Object| {
        age(other) < age(this)
            && other.annotation(SQL_STORAGE) == this.annotation(SQL_STORAGE)
            && other.spec::<HelmReleaseSpec>().is_ok_and(|spec| {
                let theirs = spec.address(&other.object_ref());
                (&theirs.name, &theirs.namespace) == (&address.name, &address.namespace)
            })
    };
    let Some(older) = all.iter().find(is_conflicting).map(Object::object_ref) else {
        return Ok(());
    };
    let message = format!(
        "{older} keeps a release of this name in the same database; give each site its own"
    );
    Err(retryable(Reason::StateError, message))
}

impl SqlStorage {
    pub async fn from_annotation(ctx: &Context<'_>) -> ReconcileResult<Option<Self>> {
        let Some(name) = ctx.object.annotation(SQL_STORAGE) else { return Ok(None) };
        let secret = ObjectRef::new(kinds::SECRET, ctx.object.namespace(), name);
        let invalid =
            |cause: &str| blocked(Reason::StateError, format!("{SQL_STORAGE}: {secret} {cause}"));
        let found = ctx.get_referenced(&secret).await?;
        let found = found.ok_or_else(|| invalid("does not exist; create it"))?;
        let text =
            |key| Some(String::from_utf8_lossy(&data_value(&found, key)?).trim_end().to_owned());
        let [Some(host), Some(name), Some(user), Some(password)] =
            ["host", "database", "username", "password"].map(text)
        else {
            return Err(invalid("needs the keys host, database, username and password"));
        };
        if host.is_empty() || !host.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c))
        {
            return Err(invalid("has a host that is neither a name nor an address"));
        }
        let port = text("port").map_or(Ok(5432), |port| port.parse());
        let port = port.map_err(|_| invalid("has a port that is not a number"))?;
        let tls = match (text("ca.crt"), text("sslmode").as_deref()) {
            (None, Some("disable")) => None,
            (Some(ca_bundle), None | Some("verify-full")) => {
                Some(tls_config(&ca_bundle).map_err(|error| invalid(&error.to_string()))?)
            }
            _ => return Err(invalid("needs either ca.crt, or sslmode set to disable")),
        };
        let secret_version = found.metadata.resource_version.clone();
        let server = Server { host, port, tls };
        Ok(Some(Self { secret, secret_version, server, name, user, password }))
    }

    pub fn helm_env(&self, relay: SocketAddr) -> [(&'static str, String); 2] {
        let quoted = |text: &str| format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'"));
        let [name, user, password] =
            [&self.name, &self.user, &self.password].map(|text| quoted(text));
        let server = format!("host={} port={}", relay.ip(), relay.port());
        let connection_string =
            format!("{server} dbname={name} user={user} password={password} sslmode=disable");
        [("HELM_DRIVER", "sql".into()), ("HELM_DRIVER_SQL_CONNECTION_STRING", connection_string)]
    }

    fn failed(&self, cause: impl std::fmt::Display) -> ReconcileError {
        let message =
            format!("cannot use Helm's records in the database of {}: {cause}", self.secret);
        retryable(Reason::StateError, message)
    }

    async fn query(
        &self,
        statement: &str,
        parameters: &[&(dyn ToSql + Sync)],
    ) -> ReconcileResult<Vec<tokio_postgres::Row>> {
        let mut config = tokio_postgres::Config::new();
        config.dbname(&self.name).user(&self.user).password(&self.password);
        config.ssl_mode(SslMode::Disable);
        let run_query = async |stream| {
            let (client, connection) = config.connect_raw(stream, NoTls).await?;
            let (rows, _) =
                tokio::join!(async move { client.query(statement, parameters).await }, connection);
            rows
        };
        let relayed = async {
            let (stream, relay) = connect(self.server.clone()).await?;
            match tokio::join!(run_query(stream), relay) {
                (Err(error), Err(cause)) if error.as_db_error().is_none() => Err(cause),
                (rows, _) => Ok(rows),
            }
        };
        let result = tokio::time::timeout(TIMEOUT, relayed).await;
        match result.map_err(|_| self.failed("no answer"))?.map_err(|error| self.failed(error))? {
            // helm makes its tables when it first runs.
            Err(error) if error.code() == Some(&SqlState::UNDEFINED_TABLE) => Ok(Vec::new()),
            rows => rows.map_err(|error| self.failed(innermost_error(&error))),
        }
    }

    /// One revision, or else the newest.
    pub async fn read(
        &self,
        address: &ReleaseAddress,
        version: Option<i64>,
    ) -> ReconcileResult<Option<Release>> {
        let statement = "SELECT body FROM releases_v1 WHERE owner = 'helm' AND namespace = $1 AND name = $2 AND version = COALESCE($3::bigint, version) ORDER BY version DESC LIMIT 1";
        let rows = self.query(statement, &[&address.namespace, &address.name, &version]).await?;
        let Some(row) = rows.last() else { return Ok(None) };
        let release =
            row.try_get::<_, &str>(0).ok().and_then(|body| Release::decode(body.as_bytes()));
        let undecodable = || self.failed("a record does not decode; restore or delete it");
        release.map(Some).ok_or_else(undecodable)
    }

    pub async fn list(&self, address: &ReleaseAddress) -> ReconcileResult<Vec<StoredRevision>> {
        let statement = "SELECT version::bigint, status FROM releases_v1 WHERE owner = 'helm' AND namespace = $1 AND name = $2";
        let rows = self.query(statement, &[&address.namespace, &address.name]).await?;
        let revision =
            |row: &tokio_postgres::Row| Ok(StoredRevision::new(row.try_get(0)?, row.try_get(1)?));
        let revisions: Result<_, tokio_postgres::Error> = rows.iter().map(revision).collect();
        revisions.map_err(|error| self.failed(error))
    }

    pub async fn create(&self, release: &Release) -> ReconcileResult<()> {
        let body = release.encode().map_err(|error| self.failed(error))?;
        let snapshot = release.snapshot();
        let key = record_name("", &snapshot).name;
        let Snapshot { namespace, name, version, status, .. } = snapshot;
        let status = serde_json::json!(status);
        let statement = "INSERT INTO releases_v1 (key, type, body, name, namespace, version, status, owner, createdAt) VALUES ($1, 'helm.sh/release.v1', $2, $3, $4, $5::bigint, $6, 'helm', EXTRACT(EPOCH FROM now())) RETURNING key";
        let created = self
            .query(statement, &[&key, &body, &name, &namespace, &version, &status.as_str()])
            .await?;
        created.first().map(drop).ok_or_else(|| self.failed("it has no table releases_v1"))
    }

    /// A row has the name and the namespace that its Secret would have.
    pub async fn delete(&self, record: &ObjectRef) -> ReconcileResult<()> {
        let statement = "DELETE FROM releases_v1 WHERE key = $1 AND namespace = $2";
        self.query(statement, &[&record.name, &record.namespace]).await.map(drop)
    }

    pub async fn store(&self, release: &Release) -> ReconcileResult<()> {
        let body = release.encode().map_err(|error| self.failed(error))?;
        let Snapshot { namespace, name, version, status, .. } = release.snapshot();
        let status = serde_json::json!(status);
        let statement = "UPDATE releases_v1 SET body = $1, status = $2 WHERE namespace = $3 AND name = $4 AND version = $5::bigint";
        self.query(statement, &[&body, &status.as_str(), &namespace, &name, &version])
            .await
            .map(drop)
    }
}
