//! Single gRPC calls to a server that is not a target, over the same kind of connection.

use axum::http::uri::PathAndQuery;
use bytes::Bytes;
use farside_api::gnmic::GnmicDuration;
use farside_api::gnmic::rest::TargetConfig;
use farside_api::{Error, Result, transient};
use tokio::task::JoinSet;
use tonic::Code;

use super::{Connection, Dialer};
use crate::gnmi::BytesCodec;

pub(crate) struct UnaryClient {
    dialer: Dialer,
    /// With the task that drives it.
    open: Option<(Connection, JoinSet<String>)>,
}

impl UnaryClient {
    pub fn new(config: TargetConfig) -> Result<Self> {
        Ok(Self { dialer: Dialer::new(config)?, open: None })
    }

    /// An error is permanent if the server refuses this very message.
    pub async fn call(&mut self, path: &'static str, message: Bytes) -> Result<Bytes> {
        let dialer = &self.dialer;
        let (connection, driver) = match self.open.take() {
            Some(open) => open,
            None => {
                dialer.connect().await.map(|(open, lost)| (open, JoinSet::from_iter([lost])))?
            }
        };
        let mut client = dialer.client(&connection);
        let call =
            client.unary(dialer.request(message), PathAndQuery::from_static(path), BytesCodec);
        let answer = tokio::time::timeout(GnmicDuration::or(dialer.config.timeout, 10), call).await;
        let answer = answer.map_err(|_| transient!("{} does not answer", dialer.config.address))?;
        let response = answer.map_err(|status| match status.code() {
            Code::InvalidArgument | Code::OutOfRange | Code::ResourceExhausted
                if status.details().is_empty() =>
            {
                Error::permanent(dialer.describe(&status))
            }
            _ => dialer.describe(&status),
        })?;
        self.open = Some((connection, driver));
        Ok(response.into_inner())
    }
}
