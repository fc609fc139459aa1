//! An enrolled node's tunnel, and what it may ask inside it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{FromRequestParts, Path, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use farside_api::release::ReleaseSpec;
use farside_api::site::{Mode, Role, SiteSpec, SiteStatus};
use farside_api::{Digest, Object, sha256_hex};
use farside_cluster::Observer;
use farside_cluster::metrics::{GaugeGuard, METRICS};
use farside_link::http::{Json, Routes, Stream, message};
use farside_link::protocol::{
    HubError, NodeConfig, Reason, Report, SignedRelease, SyncRequest, SyncResponse, TUNNEL, path,
};
use farside_link::{HEARTBEAT, NodeConnection, Side, SiteConnections, Tunnel};
use jiff::Timestamp;
use serde_json::Value;
use tokio::time::Instant;

use super::{NodeRequest, Result, clock, route, signed_release};
use crate::SiteContext;

/// A report may cost a status write, and writes are shared by every tenant.
const REPORT_SPACING: Duration = Duration::from_secs(2);
const REPORT_BURST: u32 = 40;
const MAX_TEXT_BYTES: usize = 1024;
/// How long a sync request waits for a change. Each new one tells the node's clock.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(300);

static ROUTES: LazyLock<Router> = LazyLock::new(|| {
    Router::new()
        .route(&route("sync"), post(sync))
        .route(&route("images/{*path}"), get(image))
        .route(&route("blobs/{digest}"), get(blob))
});

/// The session of a request that is about that node's own site.
struct SiteSession(Arc<Session>);

impl FromRequestParts<()> for SiteSession {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self, StatusCode> {
        let session = request.extensions.remove::<Arc<Session>>();
        let session =
            session.filter(|session| request.uri.path().starts_with(&path(&session.node.site, "")));
        session.map(Self).ok_or(StatusCode::NOT_FOUND)
    }
}

struct Session {
    node: NodeRequest,
    connections: Arc<SiteConnections>,
    /// Identifies this session's connection.
    opened: OnceLock<Timestamp>,
    /// When the first renewal through this tunnel is due.
    renew_at: Timestamp,
    /// For the rate limit: when its reports so far would have ended, one every `REPORT_SPACING`.
    rate_limit_clock: tokio::sync::Mutex<Instant>,
    may_serve_api: AtomicBool,
    /// When it was last answered, which is before it makes its next request.
    last_answered_at: parking_lot::Mutex<Timestamp>,
}

pub(super) async fn open(node: NodeRequest, request: Request) -> Result<Response> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != TUNNEL) {
        return Err(HubError::new(Reason::BadRequest, format!("ask for an upgrade to {TUNNEL}")));
    }
    let site = node.check_registration(&Observer::default()).await?;
    let valid = node.peer.valid.clone();
    if let Some(certificate_error) = &node.certificate_error {
        return Err(HubError::new(Reason::CertificateInvalid, certificate_error));
    }
    let session = Arc::new(Session {
        connections: node.fleet.connections.site(&site),
        rate_limit_clock: Instant::now().into(),
        may_serve_api: AtomicBool::new(false),
        last_answered_at: Timestamp::now().into(),
        opened: OnceLock::new(),
        renew_at: (valid.start + valid.end.duration_since(valid.start) / 2).max(Timestamp::now()),
        node,
    });
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await {
            session.run(hyper_util::rt::TokioIo::new(upgraded)).await;
        }
    });
    let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, TUNNEL)];
    Ok((StatusCode::SWITCHING_PROTOCOLS, headers).into_response())
}

impl Session {
    async fn run(self: Arc<Self>, stream: impl Stream) {
        let site = &self.node.site;
        let key = self.node.key.clone();
        let (tunnel, run_tunnel) =
            Tunnel::new(stream, Side::Hub, Routes::with(&ROUTES, self.clone()));
        self.opened.get_or_init(|| self.connections.open(&key, tunnel.clone()));
        let _gauge = GaugeGuard::new(&METRICS.tunnels);
        tracing::info!(%site, node = key.short(), "tunnel opened");
        let why = tokio::select! {
            error = run_tunnel => error.to_string(),
            why = self.until_revoked() => why,
            () = self.until_replaced() => "the node has opened another".into(),
        };
        tracing::info!(%site, node = key.short(), why, "tunnel closed");
        self.update_connection(|connection| {
            *connection =
                NodeConnection::closed(Timestamp::now().checked_sub(tunnel.idle_time()).ok());
            true
        });
    }

    fn owns(&self, connection: &NodeConnection) -> bool {
        connection.opened.as_ref() == self.opened.get()
    }

    fn update_connection(&self, change: impl FnOnce(&mut NodeConnection) -> bool) {
        self.connections
            .update(&self.node.key, |connection| self.owns(connection) && change(connection));
    }

    /// Ends when the node is revoked, or its site is deleted.
    async fn until_revoked(&self) -> String {
        let observer = Observer::default();
        loop {
            // Boxed, like all that a session only does now and then, so that one which waits is small.
            match Box::pin(self.node.check_registration(&observer)).await {
                Err(refusal) if refusal.reason != Reason::Unavailable => return refusal.message,
                _ => observer.changed().await,
            }
        }
    }

    async fn until_replaced(&self) {
        let observer = Observer::default();
        let key = &self.node.key;
        while self.connections.read(&observer).get(key).is_some_and(|found| self.owns(found)) {
            observer.changed().await;
        }
    }

    /// Rate-limits a report, truncates it, and drops what this node may not claim. Also
    /// tells whether its role could be checked.
    async fn sanitize_report(&self, mut report: Report) -> (Report, bool) {
        let mut rate_limit_clock = self.rate_limit_clock.lock().await;
        let burst_end = Instant::now() + REPORT_SPACING * REPORT_BURST;
        tokio::time::sleep(rate_limit_clock.saturating_duration_since(burst_end)).await;
        *rate_limit_clock = Instant::now().max(*rate_limit_clock) + REPORT_SPACING;

        let site = tokio::time::timeout(HEARTBEAT / 4, self.node.site(&Observer::default())).await;
        if let Ok(Ok(site)) = &site {
            let members = site.status::<SiteStatus>().unwrap_or_default().nodes;
            let member = members.iter().find(|member| member.key_id == self.node.key);
            let is_control = member.is_some_and(|member| member.role == Some(Role::Control));
            let is_attached = Mode::from_site(site) == Some(Mode::Attached);
            self.may_serve_api.store(is_control || is_attached, Ordering::Relaxed);
        }
        // Otherwise a worker could draw the site's API traffic to itself.
        report.serves_api &= self.may_serve_api.load(Ordering::Relaxed);
        let blockage = report.progress.as_mut().and_then(|progress| progress.blockage.as_mut());
        let blockage = blockage.map(|blockage| &mut blockage.message);
        let versions = report.versions.iter_mut().flat_map(|versions| {
            [
                versions.release.as_mut(),
                versions.etcd.as_mut(),
                versions.control_plane.as_mut(),
                Some(&mut versions.os),
                Some(&mut versions.kubelet),
            ]
        });
        let messages = [
            report.health_error.as_mut(),
            report.config_error.as_mut(),
            report.waiting_for.as_mut(),
            blockage,
        ];
        for text in messages.into_iter().chain(versions).flatten() {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        (report, matches!(site, Ok(Ok(_))))
    }

    /// `None` if the node already has this config.
    async fn changed_config(
        &self,
        observer: &Observer,
        known: &Option<String>,
    ) -> Result<Option<Box<SyncResponse>>> {
        let Some((node_config, release)) = self.node_config(observer).await? else {
            return Ok(None);
        };
        let text = serde_json::to_vec(&(&node_config, self.node.fleet.releases.hash(&release)));
        let config_hash = Some(sha256_hex(&text.map_err(anyhow::Error::from)?));
        Ok((config_hash != *known).then(|| {
            let node_config = Some(NodeConfig { release: signed_release(&release), ..node_config });
            SyncResponse { node_config, config_hash, certificate: None }.into()
        }))
    }

    /// The Release's spec is left out: it is large, and seldom has to be sent.
    async fn node_config(&self, observer: &Observer) -> Result<Option<(NodeConfig, Arc<Object>)>> {
        let site = self.node.site(observer).await?;
        if site.annotation(farside_api::restored::UNCONFIRMED).is_some() {
            return Ok(None);
        }
        let spec = SiteSpec::effective(&site).unwrap_or_default();
        let SiteStatus { mut nodes, upgrade, bootstrap, .. } = site.status().unwrap_or_default();
        let context = SiteContext { fleet: &self.node.fleet, observer, site: &site };
        let (image_pull, _) = context.image_pull(&spec).await?;
        nodes.retain(|member| member.role.is_some());
        let has_role = nodes.iter().any(|member| member.key_id == self.node.key);
        let connection = self.connections.read(&Observer::default()).remove(&self.node.key);
        let is_new =
            connection.and_then(|connection| connection.report?.versions?.release).is_none();
        let release = self.node.release(observer, &site, is_new).await?.filter(|_| has_role);
        let Some(release) = release else { return Ok(None) };
        let bootstrap_variables = bootstrap.unwrap_or_default().variables;
        let node_config = NodeConfig {
            high_availability: spec.high_availability,
            nodes,
            release: SignedRelease { name: release.name().into(), spec: Value::Null },
            hold: upgrade.and_then(|upgrade| upgrade.hold),
            attempt: spec.attempt,
            permit: spec.permit,
            drain: spec.drain,
            variables: spec.variables.into_iter().chain(bootstrap_variables).collect(),
            cloud_provider: spec.cloud_provider,
            download_limit: spec.download_limit,
            backup: spec.backup,
            restore: spec.restore,
            image_pull,
        };
        Ok(Some((node_config, release)))
    }
}

async fn sync(SiteSession(session): SiteSession, body: Body) -> Result<Json<SyncResponse>> {
    let response = long_poll(&session, body).await;
    *session.last_answered_at.lock() = Timestamp::now();
    response
}

async fn long_poll(session: &Session, body: Body) -> Result<Json<SyncResponse>> {
    let SyncRequest { report, config_hash, renewals, time } = Box::pin(message(body)).await?;
    let now = Timestamp::now();
    let asked = *session.last_answered_at.lock()..=now;
    let (report, is_role_checked) = Box::pin(session.sanitize_report(report)).await;
    session.update_connection(|connection| {
        let offset = clock::offset(connection.clock_offset_seconds, time, asked);
        let has_drifted = std::mem::replace(&mut connection.clock_offset_seconds, offset) != offset;
        connection.report.replace(report.clone()) != Some(report) || has_drifted
    });
    let later = (session.node.fleet.certificate_lifetime / 2).saturating_mul(renewals);
    let renew_at = session.renew_at.checked_add(later).unwrap_or(Timestamp::MAX);
    if renew_at <= now {
        let certificate = Some(session.node.issue_certificate()?);
        return Ok(Json(SyncResponse { certificate, ..SyncResponse::default() }));
    }
    let timeout = if is_role_checked { LONG_POLL_TIMEOUT } else { HEARTBEAT };
    let observer = Observer::default();
    let mut deadline = Instant::now() + timeout.min(renew_at.duration_since(now).unsigned_abs());
    loop {
        let changed = Box::pin(session.changed_config(&observer, &config_hash));
        match tokio::time::timeout_at(deadline, changed).await {
            Ok(Ok(Some(response))) => return Ok(Json(*response)),
            Ok(Ok(None)) => {}
            // A hub that cannot read its own cluster has no news, and tries again soon.
            _ => deadline = deadline.min(Instant::now() + HEARTBEAT),
        }
        if tokio::time::timeout_at(deadline, observer.changed()).await.is_err() {
            return Ok(Json(SyncResponse::default()));
        }
    }
}

async fn image(
    SiteSession(session): SiteSession,
    Path((_, _, path)): Path<(String, String, String)>,
    request: HeaderMap,
) -> Result<Response> {
    let site = session.node.site(&Observer::default()).await?;
    session.node.fleet.serve_image(&site, &path, &request).await
}

/// A node gets the files of its own site's Release, and no others.
async fn blob(
    SiteSession(session): SiteSession,
    Path((_, _, digest)): Path<(String, String, Digest)>,
    request: HeaderMap,
) -> Result<Response> {
    let node_config = session.node_config(&Observer::default()).await?;
    let release = node_config.and_then(|(_, release)| release.spec::<ReleaseSpec>().ok());
    if !release.is_some_and(|release| release.files().any(|file| file.digest == digest)) {
        let message = format!("{digest} is not part of this node's Release");
        return Err(HubError::new(Reason::NotFound, message));
    }
    tracing::info!(site = %session.node.site, node = session.node.key.short(), "sending {digest}");
    session.node.serve_blob(&digest, &request).await
}
