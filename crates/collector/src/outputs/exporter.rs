//! The output `prometheus`: a page to scrape.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use farside_api::gnmic::Span;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use super::naming::Naming;
use super::store::Store;
use super::{Fault, Message, Pace, Shaper, Sink};
use crate::settings::{Keys, listen};
use crate::tls::TlsFiles;

pub(crate) const TEXT_FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";
/// Each holds a copy of every sample.
const MOST_SCRAPES: usize = 8;

pub(super) struct Exporter(Arc<Mutex<Store>>);

pub(super) fn open(keys: &mut Keys) -> Result<(Exporter, Pace), String> {
    let given: Option<Span> = keys.take("expiration")?;
    let expiry = given.is_none_or(|own| own.0 >= 0).then(|| Span::or(given, 60));
    let store = Arc::new(Mutex::new(Store::new(
        Naming::read(keys)?,
        keys.take("export-timestamps")?,
        expiry,
        Instant::now(),
    )));
    let (path, patience) = (keys.text("path", "/metrics")?, Span::or(keys.take("timeout")?, 10));
    let tls = keys.take::<Option<TlsFiles>>("tls")?;
    let listener = listen(&keys.text("listen", ":9804")?)?;

    let (scraped, swept, turns) =
        (store.clone(), store.clone(), Arc::new(Semaphore::new(MOST_SCRAPES)));
    let scrape = async move |uri: Uri| {
        if uri.path() != path {
            return StatusCode::NOT_FOUND.into_response();
        }
        let Ok(turn) = turns.try_acquire_owned() else {
            return StatusCode::SERVICE_UNAVAILABLE.into_response();
        };
        let ((sender, mut pieces), runtime) = (mpsc::channel(4), tokio::runtime::Handle::current());
        tokio::task::spawn_blocking(move || {
            let (snapshot, _turn) = (scraped.lock().snapshot(Instant::now()), turn);
            let mut is_whole = true;
            snapshot.print(|piece| {
                is_whole = runtime.block_on(sender.send_timeout(Some(piece), patience)).is_ok();
                is_whole
            });
            let _ = is_whole.then(|| runtime.block_on(sender.send_timeout(None, patience)));
        });
        // A page that was given up on must not look whole.
        let body = futures::stream::poll_fn(move |context| {
            pieces
                .poll_recv(context)
                .map(|piece| piece.ok_or_else(|| std::io::Error::other("too slow")).transpose())
        });
        ([(header::CONTENT_TYPE, TEXT_FORMAT)], Body::from_stream(futures::StreamExt::fuse(body)))
            .into_response()
    };
    // Both end with this thread's runtime.
    tokio::spawn(crate::serve(listener, axum::Router::new().fallback(scrape), tls)?);
    tokio::spawn(async move {
        while let Some(expiry) = expiry {
            tokio::time::sleep(expiry.max(Duration::from_secs(1))).await;
            swept.lock().sweep(Instant::now());
        }
    });
    Ok((Exporter(store), Pace::default()))
}

impl Sink for Exporter {
    fn take(&mut self, message: &Message, shaper: &Shaper) -> usize {
        let events = shaper.events(message);
        self.0.lock().add(&events, Instant::now())
    }

    async fn flush(&mut self) -> Result<(), Fault> {
        Ok(())
    }

    fn clear(&mut self) {}
}
