//! The output `gnmi`, which is also a file's `gnmi-server`. It serves what has been collected, and
//! passes no request on to a target.

mod cache;
mod service;

use std::sync::Arc;
use std::time::Duration;

use farside_api::Result;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, broadcast};

use self::service::Service;
use super::{FlushPolicy, Message, Sink, Transformer};
use crate::config::ConfigKeys;
use crate::grpc;
use crate::server::listen;
use crate::tls::TlsFiles;

/// The notifications that a subscriber may fall behind by.
const MAX_UNREAD: usize = 4096;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct GnmiServer {
    address: String,
    tls: Option<TlsFiles>,
    service: Arc<Service>,
}

pub(super) fn open(keys: &mut ConfigKeys) -> Result<(GnmiServer, FlushPolicy)> {
    keys.refuse(&["service-registration"])?;
    let service = Service {
        cache: Mutex::default(),
        changes: broadcast::Sender::new(MAX_UNREAD),
        subscriptions: Semaphore::new(keys.batch_size("max-subscriptions", 64)?).into(),
    };
    let address = keys.text("address", ":57400")?;
    Ok((
        GnmiServer { address, tls: keys.take("tls")?, service: service.into() },
        FlushPolicy::default(),
    ))
}

impl Sink for GnmiServer {
    fn start(&mut self) -> Result<()> {
        let service = self.service.clone();
        let handler = move |request| service.clone().handle(request);
        // Both end with this thread's runtime.
        tokio::spawn(grpc::serve(listen(&self.address)?, self.tls.clone(), move || {
            handler.clone()
        })?);
        let service = self.service.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(EXPIRY_INTERVAL).await;
                service.cache.lock().forget_removed_subscriptions();
            }
        });
        Ok(())
    }

    fn take(&mut self, message: &Message, transformer: &Transformer) -> usize {
        let Message::Gnmi(meta, bytes) = message else { return 0 };
        let response = transformer.response(meta, bytes);
        let Some(mut notification) = response.and_then(|response| response.update) else {
            return 0;
        };
        let target = &mut notification.prefix.get_or_insert_default().target;
        if target.is_empty() {
            *target = transformer.target_name(meta);
        }
        let count = notification.update.len() + notification.delete.len();
        self.service.cache.lock().add(&notification, meta);
        let _ = self.service.changes.send(notification.into());
        count
    }

    async fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}
