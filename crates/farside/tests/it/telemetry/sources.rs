//! TargetSources, with an operator beside a bare API server, and an inventory on loopback.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use aws_lc_rs::hmac;
use axum::http::{HeaderMap, StatusCode, Uri};
use farside_api::{ObjectRef, gnmic};
use farside_node::{Authority, Identity};
use serde_json::{Value, json};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::resources;
use super::rig::{client, page};
use crate::bare::Bare;
use crate::harness::{TIMEOUT, eventually, free_port, has, until};

/// By path and query. One that is missing fails.
type Pages = Arc<Mutex<BTreeMap<&'static str, Value>>>;

async fn inventory(pages: Pages) -> u16 {
    let answer = async move |uri: Uri, headers: HeaderMap| match pages
        .lock()
        .unwrap()
        .get(uri.to_string().as_str())
    {
        _ if headers.get("authorization").is_none_or(|header| header != "Token horse") => {
            (StatusCode::UNAUTHORIZED, String::new())
        }
        Some(page) => (StatusCode::OK, page.to_string()),
        None => (StatusCode::BAD_GATEWAY, String::new()),
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    port
}

async fn declare(bare: &Bare, lines: &str) {
    for manifest in resources("default", lines) {
        eventually("its kind is served", async || {
            bare.cluster.apply("test", &manifest).await.is_ok()
        })
        .await;
    }
}

async fn targets(bare: &Bare) -> Vec<String> {
    let all = bare.cluster.list(&gnmic::TARGET, "default", "").await.unwrap();
    all.iter()
        .map(|target| format!("{} {}", target.name(), target.text("/spec/address").unwrap()))
        .collect()
}

async fn polls(bare: &Bare) {
    let device = |name: &str, host: &str| json!({"hostname": name, "ip": host, "site": "north"});
    let pages = Pages::default();
    pages.lock().unwrap().extend([
        ("/all", json!({"results": [device("A", "10.0.0.1")], "next": "two"})),
        ("/all?page=two", json!({"results": [device("b", "fd00::2")], "next": null})),
    ]);
    let port = inventory(pages.clone()).await;
    let source = ObjectRef::new(gnmic::TARGET_SOURCE, "default", "net");
    let http = json!({
        "url": format!("http://127.0.0.1:{port}/all"), "interval": "1s", "pagination": {"nextField": "self.next", "requestParam": "page"},
        "authentication": {"token": {"scheme": "Token", "tokenSecretRef": {"name": "key", "key": "token"}}},
        "mapping": {"targetsField": "self.results", "name": "item.hostname", "address": "item.ip", "labels": "{'site': item.site}"},
    });
    declare(bare, &format!("TargetSource net: {{provider: {{http: {http}}}, targetPort: 57400, targetProfile: p, targetLabels: {{site: none, role: leaf}}}}")).await;
    has(&bare.cluster, &source, "Stalled=True/Stalled", "key does not exist").await;
    declare(bare, "Secret key: {token: horse}").await;
    has(&bare.cluster, &source, "Ready=True/Ready", "").await;
    let both = ["net-a 10.0.0.1:57400", "net-b [fd00::2]:57400"];
    assert_eq!(targets(bare).await, both);
    let labels = "site=north,role=leaf,operator.gnmic.dev/targetsource=net";
    assert_eq!(bare.cluster.list(&gnmic::TARGET, "default", labels).await.unwrap().len(), 2);

    for (path, page, words) in [
        ("/all?page=two", json!({"results": [{"ip": "10.0.0.2"}]}), "an item"),
        ("/all", json!({"results": [], "next": "three"}), "page 2: the server answered 502"),
        ("/all", json!({"results": [], "next": [1]}), "nextField"),
        ("/all", json!({"error": "busy"}), "targetsField"),
    ] {
        pages.lock().unwrap().insert(path, page);
        let found = has(&bare.cluster, &source, "Degraded=True/Degraded", words).await;
        assert!(
            found.body["status"].to_string().contains("no Target is deleted"),
            "{}",
            found.body
        );
        assert_eq!(targets(bare).await, both);
    }
    pages
        .lock()
        .unwrap()
        .insert("/all", json!({"results": [device("a", "10.0.0.9")], "next": null}));
    until(&bare.cluster, &source, |found| {
        found.unwrap().integer("/status/targetsCount") == Some(1)
    })
    .await;
    assert_eq!(targets(bare).await, ["net-a 10.0.0.9:57400"]);
    bare.cluster.delete(&source).await.unwrap();
    until(&bare.cluster, &source, |found| found.is_none()).await;
    assert!(targets(bare).await.is_empty());
}

/// By POST, with a password, and from a server whose CA is its own.
async fn polls_securely(bare: &Bare) {
    let answer = async |uri: Uri, headers: HeaderMap, body: String| {
        assert_eq!(
            (headers["authorization"].as_bytes(), body.as_str()),
            (&b"Basic dTpob3JzZQ=="[..], "all")
        );
        let link = if uri.path() == "/a" { "</b>; rel=\"next\"" } else { "</a>; rel=\"prev\"" };
        (
            [("link", link)],
            json!([{"name": uri.path()[1..], "address": "host", "port": 1, "targetProfile": "p"}])
                .to_string(),
        )
    };
    let folder = tempfile::tempdir().unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Authority::open(folder.path(), "ca")
        .unwrap()
        .issue("own", Identity::user("own"), vec!["127.0.0.1".into()])
        .unwrap();
    let chain = vec![CertificateDer::from_pem_file(server.certificate).unwrap()];
    let tls = ServerConfig::builder_with_provider(farside_link::tls::provider())
        .with_safe_default_protocol_versions()
        .unwrap();
    let tls = tls
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(server.key).unwrap())
        .unwrap();
    let url = format!("https://{}/a", listener.local_addr().unwrap());
    let routes = axum::Router::new().fallback(axum::routing::post(answer));
    tokio::spawn(farside_link::tls::Server::from(tls).serve(listener, routes, TIMEOUT));
    let root = std::fs::read_to_string(folder.path().join("pki/ca.crt")).unwrap();
    declare(
        bare,
        &format!(
            "ConfigMap root: {}\nSecret pair: {}",
            json!({"pem": root}),
            json!({"json": r#"{"username": "u", "password": "horse"}"#})
        ),
    )
    .await;
    let source = ObjectRef::new(gnmic::TARGET_SOURCE, "default", "safe");
    for (tls, expected, words) in [
        ("{}", "Degraded=True/Degraded", "UnknownIssuer"),
        ("{insecureSkipVerify: true}", "Ready=True/Ready", ""),
        ("{caBundleRef: {name: root, key: pem}}", "Ready=True/Ready", ""),
    ] {
        let login = "{basic: {credentialSecretRef: {name: pair, key: json}}}";
        declare(bare, &format!("TargetSource safe: {{provider: {{http: {{url: '{url}', method: POST, body: all, authentication: {login}, tls: {tls}}}}}}}")).await;
        has(&bare.cluster, &source, expected, words).await;
    }
    assert_eq!(targets(bare).await, ["safe-a host:1", "safe-b host:1"]);
    until(&bare.cluster, &source, |found| {
        found.unwrap().integer("/status/targetsCount") == Some(2)
    })
    .await;
    bare.cluster.delete(&source).await.unwrap();
    until(&bare.cluster, &source, |found| found.is_none()).await;
}

async fn pushes(bare: &Bare, port: u16) {
    let source = |name, auth| {
        format!(
            "TargetSource {name}: {{provider: {{http: {{push: {{enabled: true, auth: {auth}}}}}}}, targetPort: 1, targetProfile: p}}\n"
        )
    };
    let lines = source("bearer", "{bearer: {tokenSecretRef: {name: key, key: token}}}")
        + &source(
            "signed",
            "{signature: {algorithm: sha256, header: X-Sign, secretRef: {name: key, key: token}}}",
        );
    declare(bare, &(lines + "Target bearer-mine: {address: 'mine:1', profile: p}")).await;
    for name in ["bearer", "signed"] {
        has(
            &bare.cluster,
            &ObjectRef::new(gnmic::TARGET_SOURCE, "default", name),
            "Ready=True/Ready",
            "it takes pushes",
        )
        .await;
    }
    let body = |name: &str, operation: &str| {
        json!([{"name": name, "address": "host", "operation": operation}]).to_string()
    };
    let signature = hex::encode(hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, b"horse"),
        body("a", "created").as_bytes(),
    ));
    let bearer = ("authorization", "Bearer horse");
    for (name, (header, value), body, code) in [
        ("bearer", ("authorization", "Bearer mule"), body("x", "created"), 401),
        ("bearer", ("x-other", ""), body("x", "created"), 401),
        ("signed", ("x-sign", &signature), body("x", "created"), 401),
        ("signed", ("x-sign", &signature), body("a", "created"), 200),
        ("bearer", bearer, body("a", "created"), 200),
        ("bearer", bearer, body("b", "updated"), 200),
        ("bearer", bearer, body("a", "deleted"), 200),
        ("bearer", bearer, body("mine", "deleted"), 400),
        ("bearer", bearer, body("../x", "created"), 400),
        ("bearer", bearer, "[{".into(), 400),
        ("absent", bearer, body("x", "created"), 400),
    ] {
        let request = client().post(format!(
            "http://127.0.0.1:{port}/api/v1/default/target-source/{name}/applyTargets"
        ));
        let answer = request.header(header, value).body(body.clone()).send().await.unwrap();
        assert_eq!(answer.status(), code, "{name} {body}: {}", answer.text().await.unwrap());
    }
    assert_eq!(targets(bare).await, ["bearer-b host:1", "bearer-mine mine:1", "signed-a host:1"]);
    // Upstream shows its plan here, credentials and all.
    declare(bare, "Cluster c: {image: i}").await;
    assert_eq!(page(port, "/clusters/default/c/plan").await, "");
}

#[tokio::test]
async fn an_inventory_is_polled_or_pushes_and_a_partial_list_deletes_nothing() {
    let bare = Bare::start("gnmic-sources").await;
    let port = free_port();
    let (_operator, log) = bare.start_role(
        "operator",
        &format!("--webhook-listen 127.0.0.1:0 --push-listen 127.0.0.1:{port}"),
    );
    polls(&bare).await;
    polls_securely(&bare).await;
    pushes(&bare, port).await;
    assert!(!std::fs::read_to_string(log).unwrap().contains("horse"));
}
