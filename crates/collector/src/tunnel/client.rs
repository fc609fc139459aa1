//! A device's side of the tunnel, for the simulated router.

use anyhow::{Result, bail, ensure};
use axum::http::uri::PathAndQuery;
use bytes::Bytes;
use futures::StreamExt;
use prost::Message;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tonic::Streaming;

use super::messages::*;
use super::{BUFFER_BYTES, relay};
use crate::gnmi::BytesCodec;
use crate::grpc::Responses;
use crate::targets::{Connection, Dialer};

async fn call(
    connection: &Connection,
    path: &'static str,
    first: Bytes,
) -> Result<(Responses, Streaming<Bytes>)> {
    let (sender, mut receiver) = mpsc::channel(64);
    sender.send(Ok(first)).await?;
    let requests = futures::stream::poll_fn(move |context| {
        receiver.poll_recv(context).map(|request| request.and_then(Result::ok))
    });
    let request = tonic::Request::new(requests.boxed());
    let mut client = connection.client();
    let responses = client.streaming(request, PathAndQuery::from_static(path), BytesCodec).await?;
    Ok((sender, responses.into_inner()))
}

/// Registers as `id`, and has `serve` answer each session, until the connection is lost.
pub(crate) async fn dial_in<F: Future<Output = Result<()>> + Send + 'static>(
    server: &Dialer,
    id: &str,
    serve: impl Fn(DuplexStream) -> F,
) -> Result<()> {
    let (connection, lost) = server.connect().await?;
    let register = async {
        let target = Registration {
            number: ADD,
            target: id.into(),
            target_type: GNMI_TYPE.into(),
            ..Registration::default()
        };
        let (_open, mut answers) = call(&connection, REGISTER, RegisterOp::target(target)).await?;
        let mut sessions = JoinSet::new();
        while let Some(message) = answers.message().await? {
            let RegisterOp { target, session } = RegisterOp::decode(message)?;
            if let Some(Registration { accept, error, .. }) = target {
                ensure!(accept, "the tunnel server refuses: {error}");
            }
            let Some(Registration { number, .. }) = session else { continue };
            let first = Data { tag: number, ..Data::default() }.encode_to_vec().into();
            let (near, far) = tokio::io::duplex(BUFFER_BYTES);
            let connection = connection.clone();
            while sessions.try_join_next().is_some() {}
            sessions.spawn(serve(far));
            sessions.spawn(async move {
                let (to, from) = call(&connection, TUNNEL, first).await?;
                relay(near, from, &to).await;
                Ok(())
            });
        }
        bail!("the tunnel server hung up")
    };
    tokio::select! {
        outcome = register => outcome,
        cause = lost => bail!(cause),
    }
}
