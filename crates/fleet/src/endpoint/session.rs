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
use farside_api::site::{Role, SiteSpec, SiteStatus};
use farside_api::{Digest, Object, sha256_hex};
use farside_cluster::Observer;
use farside_cluster::metrics::{Counted, METRICS};
use farside_link::http::{Json, Routes, Stream, message};
use farside_link::protocol::{
    News, Orders, Reason, Refusal, Report, SignedRelease, Sync, TUNNEL, path,
};
use farside_link::{HEARTBEAT, Line, Lines, Side, Tunnel};
use jiff::Timestamp;

use serde_json::Value;
use tokio::time::Instant;

use super::{Visitor, clock, route, signed};

/// A report may cost a status write, and writes are shared by every tenant.
const REPORT_SPACING: Duration = Duration::from_secs(2);
const REPORT_BURST: u32 = 40;
const MAX_TEXT_BYTES: usize = 1024;
/// How long a request for news is held. Each new one tells the node's clock.
const HOLD: Duration = Duration::from_secs(300);

static ROUTES: LazyLock<Router> = LazyLock::new(|| {
    Router::new()
        .route(&route("sync"), post(sync))
        .route(&route("images/{*path}"), get(image))
        .route(&route("blobs/{digest}"), get(blob))
});

/// The session of a request that is about that node's own site.
struct Own(Arc<Session>);

impl FromRequestParts<()> for Own {
    type Rejection = StatusCode;

    async fn from_request_parts(request: &mut Parts, (): &()) -> Result<Self, StatusCode> {
        let session = request.extensions.remove::<Arc<Session>>();
        let own =
            session.filter(|own| request.uri.path().starts_with(&path(&own.visitor.site, "")));
        own.map(Self).ok_or(StatusCode::NOT_FOUND)
    }
}

struct Session {
    visitor: Visitor,
    lines: Arc<Lines>,
    /// As its line has it.
    opened: OnceLock<Timestamp>,
    /// When the first renewal through this tunnel is due.
    renew_at: Timestamp,
    /// The time by which its reports so far are paid for.
    paid: tokio::sync::Mutex<Instant>,
    may_serve: AtomicBool,
    /// When it was last answered, which is before it makes its next request.
    answered: parking_lot::Mutex<Timestamp>,
}

pub(super) async fn open(visitor: Visitor, request: Request) -> Result<Response, Refusal> {
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != TUNNEL) {
        return Err(Refusal::new(Reason::BadRequest, format!("ask for an upgrade to {TUNNEL}")));
    }
    let site = visitor.standing(&Observer::default()).await?;
    let valid = visitor.peer.valid.clone();
    if let Some(flaw) = &visitor.flaw {
        return Err(Refusal::new(Reason::CertificateInvalid, flaw));
    }
    let session = Arc::new(Session {
        lines: visitor.fleet.switchboard.lines(&site),
        paid: Instant::now().into(),
        may_serve: AtomicBool::new(false),
        answered: Timestamp::now().into(),
        opened: OnceLock::new(),
        renew_at: (valid.start + valid.end.duration_since(valid.start) / 2).max(Timestamp::now()),
        visitor,
    });
    tokio::spawn(async move {
        if let Ok(upgraded) = hyper::upgrade::on(request).await {
            session.run(hyper_util::rt::TokioIo::new(upgraded)).await;
        }
    });
    Ok((
        StatusCode::SWITCHING_PROTOCOLS,
        [(header::CONNECTION, "upgrade"), (header::UPGRADE, TUNNEL)],
    )
        .into_response())
}

impl Session {
    async fn run(self: Arc<Self>, stream: impl Stream) {
        let (site, key) = (&self.visitor.site, self.visitor.key());
        let (tunnel, carry) = Tunnel::new(stream, Side::Hub, Routes::with(&ROUTES, self.clone()));
        self.opened.get_or_init(|| self.lines.open(&key, tunnel.clone()));
        let _counted = Counted::new(&METRICS.tunnels);
        tracing::info!(%site, node = key.short(), "tunnel opened");
        let why = tokio::select! {
            error = carry => error.to_string(),
            why = self.until_unwelcome() => why,
            () = self.until_replaced() => "the node has opened another".into(),
        };
        tracing::info!(%site, node = key.short(), why, "tunnel closed");
        self.on_own_line(|line| {
            *line = Line::closed(Timestamp::now().checked_sub(tunnel.quiet_for()).ok());
            true
        });
    }

    fn is_own(&self, line: &Line) -> bool {
        line.opened.as_ref() == self.opened.get()
    }

    fn on_own_line(&self, change: impl FnOnce(&mut Line) -> bool) {
        self.lines.update(&self.visitor.key(), |line| self.is_own(line) && change(line));
    }

    /// Ends when the node is revoked, or its site is deleted.
    async fn until_unwelcome(&self) -> String {
        let observer = Observer::default();
        loop {
            // Boxed, like all that a session only does now and then, so that one which waits is small.
            match Box::pin(self.visitor.standing(&observer)).await {
                Err(refusal) if refusal.reason != Reason::Unavailable => return refusal.message,
                _ => observer.changed().await,
            }
        }
    }

    async fn until_replaced(&self) {
        let (observer, key) = (Observer::default(), &self.visitor.key);
        while self.lines.read(&observer).get(key).is_some_and(|line| self.is_own(line)) {
            observer.changed().await;
        }
    }

    /// Cuts a report down to what this node may say, at the pace at which it may say it. Also
    /// tells whether its role could be checked.
    async fn vet(&self, mut report: Report) -> (Report, bool) {
        let mut paid = self.paid.lock().await;
        tokio::time::sleep(
            paid.saturating_duration_since(Instant::now() + REPORT_SPACING * REPORT_BURST),
        )
        .await;
        *paid = Instant::now().max(*paid) + REPORT_SPACING;

        let site =
            tokio::time::timeout(HEARTBEAT / 4, self.visitor.site(&Observer::default())).await;
        if let Ok(Ok(site)) = &site {
            let (key, roster) =
                (self.visitor.key(), site.status::<SiteStatus>().unwrap_or_default().nodes);
            let is_control = roster
                .iter()
                .any(|member| member.key_id == key && member.role == Some(Role::Control));
            self.may_serve.store(
                is_control || site.text("/spec/mode") == Some("Attached"),
                Ordering::Relaxed,
            );
        }
        // Otherwise a worker could draw the site's API traffic to itself.
        report.serves_api &= self.may_serve.load(Ordering::Relaxed);
        let blockage = report
            .progress
            .as_mut()
            .and_then(|progress| Some(&mut progress.blockage.as_mut()?.message));
        let versions = report.versions.iter_mut().flat_map(|own| {
            [
                own.release.as_mut(),
                own.etcd.as_mut(),
                own.control_plane.as_mut(),
                Some(&mut own.os),
                Some(&mut own.kubelet),
            ]
        });
        for text in
            [report.trouble.as_mut(), report.objection.as_mut(), report.doing.as_mut(), blockage]
                .into_iter()
                .chain(versions)
                .flatten()
        {
            text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
        }
        (report, matches!(site, Ok(Ok(_))))
    }

    /// Only if its orders are not those that it has.
    async fn news(
        &self,
        observer: &Observer,
        known: &Option<String>,
    ) -> Result<Option<Box<News>>, Refusal> {
        let Some((orders, release)) = self.orders(observer).await? else { return Ok(None) };
        let text = serde_json::to_vec(&(&orders, self.visitor.fleet.releases.hash(&release)));
        let orders_hash = Some(sha256_hex(&text.map_err(anyhow::Error::from)?));
        Ok((orders_hash != *known).then(|| {
            let orders = Some(Orders { release: signed(&release), ..orders });
            News { orders, orders_hash, certificate: None }.into()
        }))
    }

    /// The Release's spec is left out of them: it is large, and seldom has to be sent.
    async fn orders(&self, observer: &Observer) -> Result<Option<(Orders, Arc<Object>)>, Refusal> {
        let site = self.visitor.site(observer).await?;
        if site.annotation(farside_api::restored::UNCONFIRMED).is_some() {
            return Ok(None);
        }
        let (spec, SiteStatus { mut nodes, upgrade, bootstrap, .. }) =
            (SiteSpec::in_effect(&site).unwrap_or_default(), site.status().unwrap_or_default());
        let (pulling, _) = self.visitor.fleet.pulling(observer, &site, &spec).await?;
        nodes.retain(|member| member.role.is_some());
        let has_role = nodes.iter().any(|member| member.key_id == self.visitor.key());
        let own = self.lines.read(&Observer::default()).remove(&self.visitor.key());
        let is_new = own.and_then(|line| line.report?.versions?.release).is_none();
        let release = self.visitor.release(observer, &site, is_new).await?.filter(|_| has_role);
        let Some(release) = release else { return Ok(None) };
        let orders = Orders {
            high_availability: spec.high_availability,
            nodes,
            release: SignedRelease { name: release.name().into(), spec: Value::Null },
            hold: upgrade.and_then(|upgrade| upgrade.hold),
            attempt: spec.attempt,
            permit: spec.permit,
            drain: spec.drain,
            variables: spec
                .variables
                .into_iter()
                .chain(bootstrap.unwrap_or_default().variables)
                .collect(),
            cloud_provider: spec.cloud_provider,
            download_limit: spec.download_limit,
            backup: spec.backup,
            restore: spec.restore,
            pulling,
        };
        Ok(Some((orders, release)))
    }
}

async fn sync(Own(session): Own, body: Body) -> Result<Json<News>, Refusal> {
    let news = await_news(&session, body).await;
    *session.answered.lock() = Timestamp::now();
    news
}

async fn await_news(session: &Session, body: Body) -> Result<Json<News>, Refusal> {
    let (Sync { report, orders_hash, renewals, time }, now) =
        (Box::pin(message(body)).await?, Timestamp::now());
    let asked = *session.answered.lock()..=now;
    let (report, is_vetted) = Box::pin(session.vet(report)).await;
    session.on_own_line(|line| {
        let offset = clock::offset(line.clock_offset_seconds, time, asked);
        let has_drifted = std::mem::replace(&mut line.clock_offset_seconds, offset) != offset;
        line.report.replace(report.clone()) != Some(report) || has_drifted
    });
    let later = (session.visitor.fleet.certificate_lifetime / 2).saturating_mul(renewals);
    let renew_at = session.renew_at.checked_add(later).unwrap_or(Timestamp::MAX);
    if renew_at <= now {
        let certificate = Some(session.visitor.certificate()?);
        return Ok(Json(News { certificate, ..News::default() }));
    }
    let hold = if is_vetted { HOLD } else { HEARTBEAT };
    let observer = Observer::default();
    let mut deadline = Instant::now() + hold.min(renew_at.duration_since(now).unsigned_abs());
    loop {
        match tokio::time::timeout_at(deadline, Box::pin(session.news(&observer, &orders_hash)))
            .await
        {
            Ok(Ok(Some(news))) => return Ok(Json(*news)),
            Ok(Ok(None)) => {}
            // A hub that cannot read its own cluster has no news, and looks again soon.
            _ => deadline = deadline.min(Instant::now() + HEARTBEAT),
        }
        if tokio::time::timeout_at(deadline, observer.changed()).await.is_err() {
            return Ok(Json(News::default()));
        }
    }
}

async fn image(
    Own(session): Own,
    Path((_, _, path)): Path<(String, String, String)>,
    request: HeaderMap,
) -> Result<Response, Refusal> {
    let site = session.visitor.site(&Observer::default()).await?;
    session.visitor.fleet.serve_image(&site, &path, &request).await
}

/// A node gets the files of its own site's Release, and no others.
async fn blob(
    Own(session): Own,
    Path((_, _, digest)): Path<(String, String, Digest)>,
    request: HeaderMap,
) -> Result<Response, Refusal> {
    let orders = session.orders(&Observer::default()).await?;
    let release = orders.and_then(|(_, release)| release.spec::<ReleaseSpec>().ok());
    if !release.is_some_and(|release| release.files().any(|file| file.digest == digest)) {
        return Err(Refusal::new(
            Reason::NotFound,
            format!("{digest} is not part of this node's Release"),
        ));
    }
    tracing::info!(site = %session.visitor.site, node = session.visitor.key().short(), "sending {digest}");
    session.visitor.blob(&digest, &request).await
}
