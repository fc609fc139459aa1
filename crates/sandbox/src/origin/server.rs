//! Serves the origin's folders: charts as files, and Git by the real `git upload-pack`.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use farside_artifacts::Programs;
use farside_manifest::clean_path;
use farside_node::{Authority, Identity};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::{AUTHORITY, AUTHORIZATION, git};
use crate::layout::SandboxConfig;
use crate::relay::relay;

pub(crate) async fn serve(config: &SandboxConfig, plain: std::net::TcpListener) -> Result<()> {
    plain.set_nonblocking(true)?;
    let routes = axum::Router::new().fallback(handle_request).with_state(Arc::new(config.clone()));
    tokio::spawn(axum::serve(TcpListener::from_std(plain)?, routes).into_future());

    let authority = Authority::open(&config.layout.origin(), AUTHORITY)?;
    let issued = authority.issue("origin", Identity::user("origin"), vec!["127.0.0.1".into()])?;
    let certificate = CertificateDer::from_pem_file(issued.certificate)?;
    let key = PrivateKeyDer::from_pem_file(issued.key)?;
    let tls_config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    let tls = TlsAcceptor::from(Arc::new(tls_config));
    let ports = config.ports()?;
    let secure = TcpListener::bind(("127.0.0.1", ports.origin_tls())).await?;
    tokio::spawn(async move {
        relay(secure, vec![ports.origin()], None, |stream| tls.accept(stream)).await
    });
    Ok(())
}

async fn handle_request(
    State(config): State<Arc<SandboxConfig>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let path = clean_path("", uri.path().trim_start_matches('/')).unwrap_or_default();
    let [kind @ ("git" | "charts"), name, rest] = path.splitn(3, '/').collect::<Vec<_>>()[..]
    else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let repository = config.layout.origin().join(kind).join(name);
    if let Ok(required) = std::fs::read(repository.join(AUTHORIZATION))
        && headers.get(header::AUTHORIZATION).is_none_or(|given| given.as_bytes() != required)
    {
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic")]).into_response();
    }
    let typed = |kind, body: Vec<u8>| {
        let content_type = format!("application/x-git-upload-pack-{kind}");
        ([(header::CONTENT_TYPE, content_type)], body).into_response()
    };
    let upload = |request| upload_pack(&config.programs, &repository, request);
    let response = match (kind, rest) {
        ("charts", file) => std::fs::read(repository.join(file)).ok().map(Vec::into_response),
        (_, "info/refs") => upload(None).await.ok().map(|refs| {
            typed("advertisement", [&b"001e# service=git-upload-pack\n0000"[..], &refs].concat())
        }),
        (_, "git-upload-pack") => upload(Some(body)).await.ok().map(|pack| typed("result", pack)),
        _ => None,
    };
    response.unwrap_or_else(|| StatusCode::NOT_FOUND.into_response())
}

/// With no request, the list of references.
async fn upload_pack(programs: &Programs, repo: &Path, request: Option<Bytes>) -> Result<Vec<u8>> {
    let mut command = tokio::process::Command::from(git(programs, repo)?);
    command
        .args(["upload-pack", "--stateless-rpc"])
        .args(request.is_none().then_some("--advertise-refs"));
    let mut child = command.arg(repo).kill_on_drop(true).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(&request.unwrap_or_default()).await?;
    let output = child.wait_with_output().await?;
    anyhow::ensure!(!output.stdout.is_empty(), "no such repository");
    Ok(output.stdout)
}
