//! OpenConfig's gRPC tunnel, through which a device that dials in is reached as a target.

mod client;
mod matches;
mod messages;
mod server;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, mpsc};
use tonic::Streaming;

pub(crate) use self::client::dial_in;
pub(crate) use self::matches::TargetMatch;
use self::messages::Data;
pub(crate) use self::messages::GNMI_TYPE;
pub(crate) use self::server::{Device, Session};

const BUFFER_BYTES: usize = 64 << 10;

/// The devices that are connected, by their IDs and types.
#[derive(Default)]
pub(crate) struct Devices {
    pub connected: Mutex<BTreeMap<(String, String), Arc<Device>>>,
    pub changed: Notify,
}

/// Carries the bytes of `pipe` both ways over a Tunnel call, until either side ends.
async fn relay(
    pipe: DuplexStream,
    mut from: Streaming<Bytes>,
    to: &mpsc::Sender<tonic::Result<Bytes>>,
) {
    let (mut reader, mut writer) = tokio::io::split(pipe);
    let receive = async {
        while let Ok(Some(message)) = from.message().await {
            match Data::decode(message)? {
                Data { close: true, .. } => break,
                Data { data, .. } => writer.write_all(&data).await?,
            }
        }
        io::Result::Ok(())
    };
    let send = async {
        let mut buffer = vec![0; BUFFER_BYTES / 4];
        loop {
            let count = reader.read(&mut buffer).await.unwrap_or(0);
            let data =
                Data { tag: 0, data: Bytes::copy_from_slice(&buffer[..count]), close: count == 0 };
            if to.send(Ok(data.encode_to_vec().into())).await.is_err() || count == 0 {
                return;
            }
        }
    };
    tokio::select! {
        _ = receive => {}
        () = send => {}
    }
}
