//! The output `prometheus`: a page to scrape.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use farside_api::Result;
use farside_api::gnmic::GnmicDuration;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use super::builder::MetricBuilder;
use super::series::SeriesStore;
use super::{FlushPolicy, Message, Sink, Transformer};
use crate::config::ConfigKeys;
use crate::server::{listen, serve};
use crate::tls::TlsFiles;

pub(crate) const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
/// Each holds a copy of every sample.
const MAX_SCRAPES: usize = 8;

pub(super) struct Exporter {
    store: Arc<Mutex<SeriesStore>>,
    expiry: Option<Duration>,
    address: String,
    path: String,
    time_limit: Duration,
    tls: Option<TlsFiles>,
}

pub(super) fn open(keys: &mut ConfigKeys) -> Result<(Exporter, FlushPolicy)> {
    keys.refuse(&["service-registration"])?;
    let given: Option<GnmicDuration> = keys.take("expiration")?;
    let expiry = given.is_none_or(|span| span.0 >= 0).then(|| GnmicDuration::or(given, 60));
    let builder = MetricBuilder::read(keys)?;
    let store = SeriesStore::new(builder, keys.take("export-timestamps")?, expiry, Instant::now());
    let exporter = Exporter {
        store: Arc::new(Mutex::new(store)),
        expiry,
        address: keys.text("listen", ":9804")?,
        path: keys.text("path", "/metrics")?,
        time_limit: GnmicDuration::or(keys.take("timeout")?, 10),
        tls: keys.take("tls")?,
    };
    Ok((exporter, FlushPolicy::default()))
}

fn start(exporter: &Exporter) -> Result<()> {
    let &Exporter { ref store, expiry, time_limit, .. } = exporter;
    let listener = listen(&exporter.address)?;
    let path = exporter.path.clone();
    let scraped = store.clone();
    let expiring = store.clone();
    let permits = Arc::new(Semaphore::new(MAX_SCRAPES));
    let scrape = async move |uri: Uri| {
        if uri.path() != path {
            return StatusCode::NOT_FOUND.into_response();
        }
        let Ok(permit) = permits.try_acquire_owned() else {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        };
        let (sender, mut chunks) = mpsc::channel(4);
        let runtime = tokio::runtime::Handle::current();
        tokio::task::spawn_blocking(move || {
            let snapshot = scraped.lock().snapshot(Instant::now());
            let _permit = permit;
            let mut is_complete = true;
            snapshot.print(|chunk| {
                is_complete =
                    runtime.block_on(sender.send_timeout(Some(chunk), time_limit)).is_ok();
                is_complete
            });
            let _ = is_complete.then(|| runtime.block_on(sender.send_timeout(None, time_limit)));
        });
        // A page that was given up on must not look whole.
        let body = futures::stream::poll_fn(move |context| {
            let too_slow = || std::io::Error::other("too slow");
            chunks.poll_recv(context).map(|chunk| chunk.ok_or_else(too_slow).transpose())
        });
        let body = Body::from_stream(futures::StreamExt::fuse(body));
        ([(header::CONTENT_TYPE, TEXT_FORMAT)], body).into_response()
    };
    // Both end with this thread's runtime.
    tokio::spawn(serve(listener, axum::Router::new().fallback(scrape), exporter.tls.clone())?);
    tokio::spawn(async move {
        while let Some(expiry) = expiry {
            tokio::time::sleep(expiry.max(Duration::from_secs(1))).await;
            expiring.lock().expire(Instant::now());
        }
    });
    Ok(())
}

impl Sink for Exporter {
    fn start(&mut self) -> Result<()> {
        start(self)
    }

    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let events = transformer.events(message);
        self.store.lock().add(&events, Instant::now())
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
