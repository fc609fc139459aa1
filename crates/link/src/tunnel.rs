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

use crate::gather::{GATHERED_BYTES, Gather};
use crate::http::{self, Routes, Stream};

/// The hub pings a silent node this often.
pub const HEARTBEAT: Duration = Duration::from_secs(20);
/// A link that dies sends nothing, not even a close.
const SILENCE: Duration = Duration::from_secs(45);
/// For each end. yamux drops the whole connection past its own limit, which is well above both.
const MAX_OPEN: usize = 400;
const MAX_STREAMS: usize = 1024;
/// A node needs one for its report, and a few for files.
const MAX_ASKED_OF_HUB: usize = 32;
/// Each node keeps a request open at the hub, whose answers are short or come in large pieces.
const GATHERED_AT_HUB: usize = 512;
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
    opens: mpsc::UnboundedSender<oneshot::Sender<yamux::Stream>>,
    room: Arc<Semaphore>,
    heard: Arc<Mutex<Instant>>,
}

impl Tunnel {
    /// The future carries the tunnel, serving `routes` to the other end, and tells why it ended.
    /// Dropping it closes the tunnel.
    pub fn new(
        stream: impl Stream,
        side: Side,
        routes: impl Into<Routes>,
    ) -> (Self, impl Future<Output = anyhow::Error>) {
        let routes = routes.into();
        let (opens, mut wanted) = mpsc::unbounded_channel::<oneshot::Sender<yamux::Stream>>();
        let tunnel = Self {
            opens,
            room: Arc::new(Semaphore::new(MAX_OPEN)),
            heard: Arc::new(Mutex::new(Instant::now())),
        };
        let (heard, watcher) = (tunnel.heard.clone(), tunnel.clone());
        let stream =
            InspectReader::new(tokio::io::BufWriter::with_capacity(2 << 10, stream), move |_| {
                *heard.lock() = Instant::now()
            });

        let mut config = yamux::Config::default();
        config.set_max_num_streams(MAX_STREAMS).set_split_send_size(GATHERED_BYTES);
        config.set_max_connection_receive_window(Some(
            MAX_STREAMS * yamux::DEFAULT_CREDIT as usize + SHARED_WINDOW_BYTES,
        ));
        let mode = if side == Side::Hub { yamux::Mode::Server } else { yamux::Mode::Client };
        let (mut connection, mut opener, mut served) =
            (yamux::Connection::new(stream.compat(), config, mode), None, JoinSet::new());
        let carry = std::future::poll_fn(move |context| {
            loop {
                if opener.is_none()
                    && let Poll::Ready(next) = wanted.poll_recv(context)
                {
                    opener = next;
                }
                if opener.is_some()
                    && let Poll::Ready(stream) = connection.poll_new_outbound(context)
                {
                    match (opener.take(), stream) {
                        (Some(opener), Ok(stream)) => drop(opener.send(stream)),
                        (_, failed) => return Poll::Ready(failed.err()),
                    }
                    continue;
                }
                match std::task::ready!(connection.poll_next_inbound(context)) {
                    Some(Ok(_)) if side == Side::Hub && served.len() >= MAX_ASKED_OF_HUB => {}
                    Some(Ok(stream)) => {
                        let bytes =
                            if side == Side::Hub { GATHERED_AT_HUB } else { GATHERED_BYTES };
                        let stream = Gather::new(stream.compat(), bytes);
                        served.spawn(http::serve(stream, routes.clone(), SILENCE));
                    }
                    ended => return Poll::Ready(ended.and_then(Result::err)),
                }
                while served.try_join_next().is_some() {}
            }
        });
        let fall_silent = async move {
            while let Some(left) = SILENCE.checked_sub(watcher.quiet_for()) {
                let end = Instant::now() + left;
                // Waking is enough: yamux pings whenever it is polled ten seconds after a pong.
                tokio::time::sleep_until(if side == Side::Hub {
                    end.min(next_ping())
                } else {
                    end
                })
                .await;
            }
        };
        let run = async move {
            tokio::select! {
                error = carry => error.map_or_else(|| anyhow!("the other end closed it"), Into::into),
                () = fall_silent => anyhow!("nothing was heard for {SILENCE:?}"),
            }
        };
        (tunnel, run)
    }

    pub fn quiet_for(&self) -> Duration {
        self.heard.lock().elapsed()
    }

    pub async fn send(&self, request: Request<Body>) -> Result<Response<Body>> {
        let place = self
            .room
            .clone()
            .try_acquire_owned()
            .ok()
            .context("the tunnel has too many open requests")?;
        let (opener, opened) = oneshot::channel();
        let _ = self.opens.send(opener);
        let stream = opened.await.ok().context("the tunnel has closed")?;
        // The reader holds the place for as long as the stream lives.
        http::send(
            InspectReader::new(stream.compat(), move |_| {
                let _held = &place;
            }),
            request,
        )
        .await
    }
}
