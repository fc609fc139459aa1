//! Serves the origin's folders: charts as files, and Git by the real `git upload-pack`.

use std::path::PathBuf;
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
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use super::{AUTHORITY, AUTHORIZATION, git};
use crate::Layout;
use crate::layout::Plan;
use crate::relay::relay;

struct Served {
    folder: PathBuf,
    programs: Programs,
}

pub(crate) async fn serve(
    layout: &Layout,
    plan: &Plan,
    plain: std::net::TcpListener,
) -> Result<()> {
    let served = Arc::new(Served { folder: layout.origin(), programs: plan.programs.clone() });
    plain.set_nonblocking(true)?;
    let routes = axum::Router::new().fallback(answer).with_state(served);
    tokio::spawn(axum::serve(TcpListener::from_std(plain)?, routes).into_future());

    let own = Authority::open(&layout.origin(), AUTHORITY)?.issue(
        "origin",
        Identity::user("origin"),
        vec!["127.0.0.1".into()],
    )?;
    let (certificate, key) =
        (CertificateDer::from_pem_file(own.certificate)?, PrivateKeyDer::from_pem_file(own.key)?);
    let config = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    let tls = TlsAcceptor::from(Arc::new(config));
    let ports = plan.ports()?;
    let secure = TcpListener::bind(("127.0.0.1", ports.origin_tls())).await?;
    tokio::spawn(async move {
        relay(secure, vec![ports.origin()], None, |stream| tls.accept(stream)).await
    });
    Ok(())
}

async fn answer(
    State(served): State<Arc<Served>>,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let path = clean_path("", uri.path().trim_start_matches('/')).unwrap_or_default();
    let [kind @ ("git" | "charts"), name, rest] = path.splitn(3, '/').collect::<Vec<_>>()[..]
    else {
        return StatusCode::NOT_FOUND.into_response();
    };
    let repository = served.folder.join(kind).join(name);
    if let Ok(demanded) = std::fs::read(repository.join(AUTHORIZATION))
        && headers.get(header::AUTHORIZATION).is_none_or(|given| given.as_bytes() != demanded)
    {
        return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Basic")]).into_response();
    }
    let typed = |kind, body: Vec<u8>| {
        ([(header::CONTENT_TYPE, format!("application/x-git-upload-pack-{kind}"))], body)
            .into_response()
    };
    let answer = match (kind, rest) {
        ("charts", file) => {
            std::fs::read(repository.join(file)).ok().map(IntoResponse::into_response)
        }
        (_, "info/refs") => (upload_pack(&served, repository, None).await.ok()).map(|refs| {
            typed(
                "advertisement",
                [b"001e# service=git-upload-pack\n0000", refs.as_slice()].concat(),
            )
        }),
        (_, "git-upload-pack") => upload_pack(&served, repository, Some(body))
            .await
            .ok()
            .map(|pack| typed("result", pack)),
        _ => None,
    };
    answer.unwrap_or_else(|| StatusCode::NOT_FOUND.into_response())
}

/// With no request, the list of references.
async fn upload_pack(
    served: &Served,
    repository: PathBuf,
    request: Option<Bytes>,
) -> Result<Vec<u8>> {
    let mut command = tokio::process::Command::from(git(&served.programs, &repository)?);
    command
        .args(["upload-pack", "--stateless-rpc"])
        .args(request.is_none().then_some("--advertise-refs"));
    let mut child = command.arg(repository).kill_on_drop(true).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(&request.unwrap_or_default()).await?;
    let output = child.wait_with_output().await?;
    anyhow::ensure!(!output.stdout.is_empty(), "no such repository");
    Ok(output.stdout)
}
