//! The collector's side of the tunnel.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::DuplexStream;
use tokio::sync::oneshot;
use tonic::{Result, Status, Streaming};

use super::messages::*;
use super::{BUFFER_BYTES, Devices, relay};
use crate::grpc::{self, Responses};

const MAX_TARGETS: usize = 100_000;
const MAX_NAME_BYTES: usize = 253;

/// One connection from a device.
pub(crate) struct Session {
    devices: Arc<Devices>,
    last_tag: AtomicI32,
    /// By tag, whoever waits for the device to open a stream.
    waiting: Mutex<HashMap<i32, oneshot::Sender<anyhow::Result<DuplexStream>>>>,
}

/// A target that a device has registered.
pub(crate) struct Device {
    id: String,
    type_: String,
    session: Arc<Session>,
    requests: Responses,
}

impl Device {
    pub async fn dial(&self) -> anyhow::Result<DuplexStream> {
        let number = (self.session.last_tag.fetch_add(1, Relaxed) & i32::MAX).max(1);
        let (sender, opened) = oneshot::channel();
        {
            let mut waiting = self.session.waiting.lock();
            waiting.retain(|_, sender| !sender.is_closed());
            waiting.insert(number, sender);
        }
        let target = self.id.clone();
        let target_type = self.type_.clone();
        let request =
            Registration { number, accept: true, target, target_type, error: String::new() };
        self.requests
            .send(Ok(RegisterOp::session(request)))
            .await
            .ok()
            .context("its tunnel has closed")?;
        opened.await.context("its tunnel has closed")?
    }
}

/// The targets of one Register call. They go when it ends.
struct Registered<'a> {
    devices: &'a Devices,
    keys: BTreeSet<(String, String)>,
}

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        let mut connected = self.devices.connected.lock();
        self.keys.iter().for_each(|key| drop(connected.remove(key)));
        self.devices.changed.notify_one();
    }
}

impl Registered<'_> {
    /// Gives why it is refused, if it is.
    fn change(&mut self, operation: i32, device: Device) -> Option<&'static str> {
        let key = (device.id.clone(), device.type_.clone());
        let mut connected = self.devices.connected.lock();
        match operation {
            ADD if key.0.is_empty() || key.0.len().max(key.1.len()) > MAX_NAME_BYTES => {
                return Some("a target's ID must have 1 to 253 bytes");
            }
            ADD if connected.len() >= MAX_TARGETS => {
                return Some("the collector has 100,000 devices already");
            }
            ADD if connected.contains_key(&key) => {
                return Some("a target with this ID is connected already");
            }
            ADD => {
                self.keys.insert(key.clone());
                connected.insert(key, device.into())
            }
            REMOVE if self.keys.remove(&key) => connected.remove(&key),
            _ => return Some("this connection has no such target"),
        };
        self.devices.changed.notify_one();
        None
    }
}

impl Session {
    pub fn new(devices: Arc<Devices>) -> Arc<Self> {
        Arc::new(Self { devices, last_tag: 1.into(), waiting: Mutex::default() })
    }

    pub async fn handle(self: Arc<Self>, request: grpc::Request) -> grpc::Response {
        match request.uri().path() {
            REGISTER => {
                grpc::streaming(request, |call, to| self.register(call.into_inner(), to)).await
            }
            TUNNEL => grpc::streaming(request, |call, to| self.tunnel(call.into_inner(), to)).await,
            _ => Status::unimplemented("it is a gRPC tunnel server").into_http(),
        }
    }

    async fn register(self: Arc<Self>, mut from: Streaming<Bytes>, to: Responses) -> Result<()> {
        let mut registered = Registered { devices: &self.devices, keys: BTreeSet::new() };
        while let Some(message) = from.message().await? {
            let answer = match grpc::decode(message)? {
                RegisterOp {
                    target: Some(Registration { number, target, target_type, .. }),
                    ..
                } => {
                    let id = target.clone();
                    let type_ = target_type.clone();
                    let device = Device { id, type_, session: self.clone(), requests: to.clone() };
                    let refusal = registered.change(number, device);
                    if let Some(cause) = refusal {
                        let id = &target[..target.floor_char_boundary(MAX_NAME_BYTES)];
                        tracing::warn!(?id, cause, "refused a device that dialled in");
                    }
                    let error = refusal.unwrap_or_default().into();
                    RegisterOp::target(Registration {
                        number: 0,
                        accept: refusal.is_none(),
                        target,
                        target_type,
                        error,
                    })
                }
                RegisterOp { session: Some(Registration { number, error, .. }), .. }
                    if !error.is_empty() =>
                {
                    let refusal =
                        anyhow!("it refuses: {}", &error[..error.floor_char_boundary(300)]);
                    let _ =
                        self.waiting.lock().remove(&number).map(|sender| sender.send(Err(refusal)));
                    continue;
                }
                RegisterOp { session: Some(Registration { number, .. }), .. } => {
                    let error = "this server opens sessions, and accepts none".into();
                    RegisterOp::session(Registration { number, error, ..Registration::default() })
                }
                // One device is not told of the others.
                _ => continue,
            };
            let _ = to.send(Ok(answer)).await;
        }
        Ok(())
    }

    async fn tunnel(self: Arc<Self>, mut from: Streaming<Bytes>, to: Responses) -> Result<()> {
        let Data { tag, .. } = grpc::decode(from.message().await?.unwrap_or_default())?;
        let sender = self.waiting.lock().remove(&tag);
        let sender = sender.ok_or_else(|| Status::not_found("no session has this tag"))?;
        let (near, far) = tokio::io::duplex(BUFFER_BYTES);
        let _ = sender.send(Ok(far));
        relay(near, from, &to).await;
        Ok(())
    }
}
