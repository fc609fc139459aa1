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
    supply: Supply,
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
    let supply = Supply {
        cache: folder.path().join("cache"),
        offline: None,
        conda: url.clone(),
        debian: vec![url],
        debian_keyring: Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/keyring.gpg"),
        save_to: None,
    };
    Mirror { supply, requests, folder }
}

fn pin(version: u8) -> Pin {
    let sha256 = if version == 2 { sha256_hex(PACKAGE) } else { "1".repeat(64) };
    Pin { suite: Some("test".into()), file: format!("pool/greeter_{version}_amd64.deb"), sha256 }
}

async fn greeting(supply: &Supply, version: u8) -> Result<String, String> {
    let place =
        cache::unpacked(supply, "greeter", &pin(version)).await.map_err(|e| format!("{e:#}"))?;
    Ok(std::fs::read_to_string(place.join("usr/bin/greeter")).unwrap())
}

#[tokio::test]
async fn two_at_once_make_one_download() {
    let mirror = mirror(PACKAGE, RELEASE).await;
    let both = tokio::join!(greeting(&mirror.supply, 2), greeting(&mirror.supply, 2));
    assert_eq!(both, (Ok("hello\n".into()), Ok("hello\n".into())));
    assert_eq!(mirror.requests.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn a_cut_download_is_refused_and_spoils_nothing() {
    let cut = mirror(&PACKAGE[..100], RELEASE).await;
    assert!(greeting(&cut.supply, 2).await.unwrap_err().contains("damaged"));
    let whole = mirror(PACKAGE, RELEASE).await;
    let same_cache = Supply { cache: cut.supply.cache.clone(), ..whole.supply.clone() };
    assert_eq!(greeting(&same_cache, 2).await.unwrap(), "hello\n");
}

#[tokio::test]
async fn a_dropped_build_gives_way_to_its_signed_successor() {
    let mirror = mirror(PACKAGE, RELEASE).await;
    assert_eq!(greeting(&mirror.supply, 1).await.unwrap(), "hello\n");
}

#[tokio::test]
async fn a_successor_needs_the_whole_chain_of_trust() {
    let forged = mirror(PACKAGE, &RELEASE.replace("Origin: Test", "Origin: Evil")).await;
    assert!(greeting(&forged.supply, 1).await.unwrap_err().contains("not signed"));
    let swapped = mirror(b"another package", RELEASE).await;
    assert!(greeting(&swapped.supply, 1).await.unwrap_err().contains("tampered"));
}

#[tokio::test]
async fn a_saved_folder_serves_with_no_mirror() {
    let mirror = mirror(PACKAGE, RELEASE).await;
    let saved = mirror.folder.path().join("saved");
    greeting(&mirror.supply.clone().saving_to(saved.clone()), 2).await.unwrap();
    let cache = mirror.folder.path().join("other-cache");
    let offline = Supply { cache, offline: Some(saved), ..mirror.supply.clone() };
    assert_eq!(greeting(&offline, 2).await.unwrap(), "hello\n");
    assert!(greeting(&offline, 1).await.unwrap_err().contains("farside programs --save"));
    assert_eq!(mirror.requests.load(Ordering::SeqCst), 1);
}

#[tokio::test]
async fn another_distribution_takes_what_conda_forge_has() {
    let supply = Supply { debian: Vec::new(), ..mirror(PACKAGE, RELEASE).await.supply };
    let pins = catalog::pins().unwrap();
    assert!(supply.choose(&pins["etcd-server"]).unwrap().file.ends_with(".tar.bz2"));
    assert!(supply.choose(&pins["containerd"]).is_none());
}
