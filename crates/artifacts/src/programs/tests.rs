//! The cache against a mirror on loopback. `fixtures/README.md` describes the signed files.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axum::http::{StatusCode, Uri};
use farside_api::sha256_hex;

use super::catalog::Pin;
use super::*;

const PACKAGE: &[u8] = include_bytes!("../../fixtures/greeter_2_amd64.deb");
const RELEASE: &str = include_str!("../../fixtures/InRelease");
const INDEX: &[u8] = include_bytes!("../../fixtures/Packages.xz");

struct Mirror {
    sources: Mirrors,
    requests: Arc<AtomicUsize>,
    folder: tempfile::TempDir,
}

async fn mirror(package: &[u8], release: &str) -> Mirror {
    let files = BTreeMap::from([
        ("/pool/greeter_2_amd64.deb", package.to_vec()),
        ("/dists/test/InRelease", release.into()),
        ("/dists/test/main/binary-amd64/Packages.xz", INDEX.to_vec()),
    ]);
    let requests = Arc::new(AtomicUsize::new(0));
    let count = requests.clone();
    let serve = move |uri: Uri| async move {
        count.fetch_add(1, Ordering::SeqCst);
        files.get(uri.path()).cloned().ok_or(StatusCode::NOT_FOUND)
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(serve)).into_future());
    let folder = tempfile::tempdir().unwrap();
    let sources = Mirrors {
        cache: folder.path().join("cache"),
        offline: None,
        conda: url.clone(),
        debian: vec![url],
        debian_keyring: Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/keyring.gpg"),
        save_to: None,
    };
    Mirror { sources, requests, folder }
}

fn pin(version: u8) -> Pin {
    let sha256 = if version == 2 { sha256_hex(PACKAGE) } else { "1".repeat(64) };
    Pin { suite: Some("test".into()), file: format!("pool/greeter_{version}_amd64.deb"), sha256 }
}

async fn greeting(sources: &Mirrors, version: u8) -> farside_api::Result<String> {
    let folder = cache::unpacked(sources, "greeter", &pin(version)).await;
    let folder = folder.map_err(|error| farside_api::transient!("{error:#}"))?;
    Ok(std::fs::read_to_string(folder.join("usr/bin/greeter")).unwrap())
}

#[tokio::test]
async fn concurrent_requests_share_one_download() {
    let mirror = mirror(PACKAGE, RELEASE).await;
    let both = tokio::join!(greeting(&mirror.sources, 2), greeting(&mirror.sources, 2));
    assert_eq!(both, (Ok("hello\n".into()), Ok("hello\n".into())));
    assert_eq!(mirror.requests.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn a_truncated_download_is_refused_and_not_cached() {
    let truncated = mirror(&PACKAGE[..100], RELEASE).await;
    assert!(greeting(&truncated.sources, 2).await.unwrap_err().message().contains("damaged"));
    let whole = mirror(PACKAGE, RELEASE).await;
    let same_cache = Mirrors { cache: truncated.sources.cache.clone(), ..whole.sources.clone() };
    assert_eq!(greeting(&same_cache, 2).await.unwrap(), "hello\n");
}

#[tokio::test]
async fn a_dropped_build_is_replaced_by_its_signed_successor() {
    let mirror = mirror(PACKAGE, RELEASE).await;
    assert_eq!(greeting(&mirror.sources, 1).await.unwrap(), "hello\n");
}

#[tokio::test]
async fn a_successor_needs_the_whole_chain_of_trust() {
    let forged = mirror(PACKAGE, &RELEASE.replace("Origin: Test", "Origin: Evil")).await;
    assert!(greeting(&forged.sources, 1).await.unwrap_err().message().contains("not signed"));
    let swapped = mirror(b"another package", RELEASE).await;
    assert!(greeting(&swapped.sources, 1).await.unwrap_err().message().contains("tampered"));
}

#[tokio::test]
async fn a_saved_folder_serves_with_no_mirror() {
    let mirror = mirror(PACKAGE, RELEASE).await;
    let saved = mirror.folder.path().join("saved");
    greeting(&mirror.sources.clone().saving_packages_to(saved.clone()), 2).await.unwrap();
    let cache = mirror.folder.path().join("other-cache");
    let offline = Mirrors { cache, offline: Some(saved), ..mirror.sources.clone() };
    assert_eq!(greeting(&offline, 2).await.unwrap(), "hello\n");
    assert!(greeting(&offline, 1).await.unwrap_err().message().contains("farside programs --save"));
    assert_eq!(mirror.requests.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn another_distribution_takes_what_conda_forge_has() {
    let sources = Mirrors { debian: Vec::new(), ..mirror(PACKAGE, RELEASE).await.sources };
    let pins = catalog::pins().unwrap();
    assert!(sources.select_build(&pins["etcd-server"]).unwrap().file.ends_with(".tar.bz2"));
    assert!(sources.select_build(&pins["containerd"]).is_none());
}
