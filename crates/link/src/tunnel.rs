//! Many streams on one connection, opened from either end.
//!
//! Each stream has a window of its own, so one whose reader is slow holds up no other, and the
//! windows together bound a tunnel's memory.

use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use axum::body::Body;
use axum::http::{Request, Response};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::compat::{FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
use tokio_util::io::InspectReader;

use crate::coalescing_writer::{CoalescingWriter, WRITE_BUFFER_BYTES};
use crate::http::{self, Routes, Stream};

/// The hub pings a silent node this often.
pub const HEARTBEAT: Duration = Duration::from_secs(20);
/// A link that dies sends nothing, not even a close.
const IDLE_TIMEOUT: Duration = Duration::from_secs(45);
/// For each end. yamux drops the whole connection past its own limit, which is well above both.
const MAX_OPEN_REQUESTS: usize = 400;
const MAX_STREAMS: usize = 1024;
/// A node needs one for its report, and a few for files.
const MAX_REQUESTS_TO_HUB: usize = 32;
/// Each node keeps a request open at the hub, whose answers are short or come in large pieces.
const HUB_WRITE_BUFFER_BYTES: usize = 512;
/// Beyond each stream's first window, for those that a long link would otherwise slow down.
const SHARED_WINDOW_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Hub,
    Node,
}

/// On a whole second, so that a fleet's pings go out together and the hub sleeps between.
fn next_ping() -> Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    *START + Duration::from_secs(START.elapsed().as_secs()) + HEARTBEAT
}

#[derive(Clone)]
pub struct Tunnel {
    open_requests: mpsc::UnboundedSender<oneshot::Sender<yamux::Stream>>,
    permits: Arc<Semaphore>,
    last_read: Arc<Mutex<Instant>>,
}

impl Tunnel {
    /// The future drives the tunnel, serving `routes` to the other end, and returns why it ended.
    /// Dropping it closes the tunnel.
    pub fn new(
        stream: impl Stream,
        side: Side,
        routes: impl Into<Routes>,
    ) -> (Self, impl Future<Output = anyhow::Error>) {
        let routes = routes.into();
        let (open_requests, mut open_receiver) = mpsc::unbounded_channel();
        let tunnel = Self {
            open_requests,
            permits: Arc::new(Semaphore::new(MAX_OPEN_REQUESTS)),
            last_read: Arc::new(Mutex::new(Instant::now())),
        };
        let last_read = tunnel.last_read.clone();
        let watcher = tunnel.clone();
        let stream = tokio::io::BufWriter::with_capacity(2 << 10, stream);
        let stream = InspectReader::new(stream, move |_| *last_read.lock() = Instant::now());

        let mut config = yamux::Config::default();
        config.set_max_num_streams(MAX_STREAMS).set_split_send_size(WRITE_BUFFER_BYTES);
        let window = MAX_STREAMS * yamux::DEFAULT_CREDIT as usize + SHARED_WINDOW_BYTES;
        config.set_max_connection_receive_window(Some(window));
        let (mode, write_buffer) = match side {
            Side::Hub => (yamux::Mode::Server, HUB_WRITE_BUFFER_BYTES),
            Side::Node => (yamux::Mode::Client, WRITE_BUFFER_BYTES),
        };
        let mut connection = yamux::Connection::new(stream.compat(), config, mode);
        let mut opener = None;
        let mut served = JoinSet::new();
        let drive = std::future::poll_fn(move |cx| {
            loop {
                if opener.is_none()
                    && let Poll::Ready(next) = open_receiver.poll_recv(cx)
                {
                    opener = next;
                }
                if opener.is_some()
                    && let Poll::Ready(stream) = connection.poll_new_outbound(cx)
                {
                    match (opener.take(), stream) {
                        (Some(opener), Ok(stream)) => drop(opener.send(stream)),
                        (_, failed) => return Poll::Ready(failed.err()),
                    }
                    continue;
                }
                match std::task::ready!(connection.poll_next_inbound(cx)) {
                    Some(Ok(_)) if side == Side::Hub && served.len() >= MAX_REQUESTS_TO_HUB => {}
                    Some(Ok(stream)) => {
                        let stream = CoalescingWriter::new(stream.compat(), write_buffer);
                        served.spawn(http::serve(stream, routes.clone(), IDLE_TIMEOUT));
                    }
                    ended => return Poll::Ready(ended.and_then(Result::err)),
                }
                while served.try_join_next().is_some() {}
            }
        });
        let idle_timeout = async move {
            while let Some(remaining) = IDLE_TIMEOUT.checked_sub(watcher.idle_time()) {
                let end = Instant::now() + remaining;
                // Waking is enough: yamux pings whenever it is polled ten seconds after a pong.
                let wake_at = if side == Side::Hub { end.min(next_ping()) } else { end };
                tokio::time::sleep_until(wake_at).await;
            }
        };
        let run = async move {
            tokio::select! {
                error = drive => error.map_or_else(|| anyhow!("the other end closed it"), Into::into),
                () = idle_timeout => anyhow!("nothing was received for {IDLE_TIMEOUT:?}"),
            }
        };
        (tunnel, run)
    }

    pub fn idle_time(&self) -> Duration {
        self.last_read.lock().elapsed()
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        let permit = self.permits.clone().try_acquire_owned().ok();
        let permit = permit.context("the tunnel has too many open requests")?;
        let (opener, opened) = oneshot::channel();
        let _ = self.open_requests.send(opener);
        let stream = opened.await.ok().context("the tunnel has closed")?;
        // The reader holds the permit for as long as the stream lives.
        let stream = InspectReader::new(stream.compat(), move |_| {
            let _held = &permit;
        });
        http::send(stream, request).await
    }
}
