//! The audit line. It is written when dropped, so a caller who hangs up early is in it too.

use std::net::IpAddr;

use axum::extract::Request;
use axum::http::{Method, StatusCode};
use farside_cluster::metrics::METRICS;

pub(crate) struct AuditEntry {
    from: IpAddr,
    method: Method,
    /// The query is left out, as that of an exec holds its command.
    path: String,
    pub user: String,
    pub site: String,
    pub status: Option<StatusCode>,
    /// The hub asking whether a site is there.
    pub is_probe: bool,
}

impl AuditEntry {
    pub fn new(from: IpAddr, request: &Request) -> Self {
        Self {
            from,
            method: request.method().clone(),
            path: request.uri().path().into(),
            user: String::new(),
            site: String::new(),
            status: None,
            is_probe: false,
        }
    }
}

impl Drop for AuditEntry {
    fn drop(&mut self) {
        let Self { from, method, path, user, site, status, is_probe } = &*self;
        if !is_probe {
            let class =
                status.map_or("none".into(), |status| format!("{}xx", status.as_u16() / 100));
            METRICS.proxy_requests.get_or_create(&[("code", class)]).inc();
            tracing::info!(user, %from, site, %method, path, status = status.map(|status| status.as_u16()), "audit");
        }
    }
}
