//! Reaching a site through the hub, with the real kubectl.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::{Kind, ObjectRef, kinds};
use farside_cluster::data_value;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Case, eventually, failed, logged, succeeded, until};
use crate::manifests::*;

#[tokio::test]
async fn kubectl_works_unchanged() {
    let case = Case::new("kubectl").await;
    let kubectl = |line: &str| succeeded(case.run("site-1", &format!("kubectl -n kubectl {line}")));
    let _watch = case.start("site-1", "kubectl -n kubectl get pods --watch", &case.file("watch"));
    let container = json!({"name": "main", "image": farside_sandbox::BUSYBOX_IMAGE, "command": ["sh", "-c", "echo served >/tmp/index.html; echo started; httpd -f -p 80 -h /tmp"]});
    let container = merged(
        container,
        json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}}),
    );
    let pod = case.at_site(kinds::POD, "web");
    until(&case.site, &case.at_site(Kind::new("v1", "ServiceAccount"), "default"), |found| {
        found.is_some()
    })
    .await;
    case.site
        .apply("test", &pod.manifest(json!({"spec": {"containers": [container]}})))
        .await
        .unwrap();
    logged(&case.file("watch"), "1/1").await;
    assert_eq!(kubectl("logs web"), "started\n");
    assert_eq!(kubectl("exec web -- cat /tmp/index.html"), "served\n");
    assert_eq!(kubectl("get --raw /api/v1/namespaces/kubectl/pods/web/proxy/"), "served\n");

    let redirected =
        case.run("site-1", "kubectl get --raw /api/v1/namespaces/kubectl/pods/web/proxy");
    assert!(failed(redirected).contains("redirect"));

    let large = farside_link::random_hex(4 << 20);
    std::fs::write(case.file("up"), &large).unwrap();
    kubectl("cp kubectl-up web:/tmp/large");
    kubectl("cp web:/tmp/large kubectl-down");
    assert!(std::fs::read_to_string(case.file("down")).unwrap() == large);

    let _forward =
        case.start("site-1", "kubectl -n kubectl port-forward web :80", &case.file("forward"));
    let output = logged(&case.file("forward"), " -> 80").await;
    let mut stream =
        tokio::net::TcpStream::connect(output.split(' ').nth(2).unwrap()).await.unwrap();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).await.unwrap();
    assert!(page.ends_with("served\n"), "{page}");
}

/// Writes `<name>.kubeconfig`, which leads to site-1 with these credentials.
fn way_in(case: &Case, name: &str, user: Value) {
    let admin =
        farside_manifest::parse_document(&std::fs::read(case.layout.kubeconfig("site-1")).unwrap())
            .unwrap();
    std::fs::write(
        case.layout.kubeconfig(name),
        merged(admin, json!({"users": [{"name": "site-1", "user": user}]})).to_string(),
    )
    .unwrap();
}

#[tokio::test]
async fn people_reach_a_site_as_themselves_and_only_if_allowed() {
    let case = Case::new("people").await;
    let hub = |line: &str| succeeded(case.run("hub", &format!("kubectl {line}")));
    hub("create namespace people");
    for (name, role, namespace) in [
        ("user", "user", "default"),
        ("reader", "troubleshooter", "default"),
        ("stranger", "user", "people"),
    ] {
        hub(&format!("-n people create serviceaccount {name}"));
        hub(&format!(
            "-n {namespace} create rolebinding people-{name} --clusterrole farside-site-{role} --serviceaccount people:{name}"
        ));
        way_in(
            &case,
            name,
            json!({"token": hub(&format!("-n people create token {name}")).trim()}),
        );
    }
    let get = |who, what: &str| case.run(who, &format!("kubectl get --raw {what}"));
    assert!(
        failed(get("stranger", "/api")).contains("may not get sites/proxy for Site/default/site-1")
    );
    let seen =
        succeeded(case.run("user", "kubectl auth whoami --as admin --as-group system:masters"));
    assert!(
        seen.contains("hub:system:serviceaccount:people:user") && !seen.contains("masters"),
        "{seen}"
    );
    assert!(failed(get("user", "/api/v1/pods")).contains("cannot list resource \"pods\""));

    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let spec = json!({"group": "vendor.example", "scope": "Cluster", "names": {"kind": "Radio", "plural": "radios"}, "versions": [version]});
    case.site
        .apply("test", &object(&kinds::CRD, "radios.vendor.example", json!({"spec": spec})))
        .await
        .unwrap();
    eventually("a vendor's kind can be read", async || {
        get("reader", "/apis/vendor.example/v1/radios").status.success()
    })
    .await;
    succeeded(get("reader", "/api/v1/pods"));
    for secret in ["/api/v1/secrets", "/api/v1/nodes/node-1/proxy/pods"] {
        assert!(failed(get("reader", secret)).contains("Forbidden"));
    }
    assert!(
        failed(case.run("reader", "kubectl -n people create configmap a"))
            .contains("may not create sites/proxy")
    );

    // The site's own CA means nothing to the hub.
    let foreign =
        farside_node::Authority::from_state_dir(&case.layout.state("site-1/node-1")).unwrap();
    let foreign: Value = serde_json::from_str(
        &foreign.kubeconfig("a", 1, farside_node::Identity::administrator("admin")).unwrap(),
    )
    .unwrap();
    for user in [foreign["users"][0]["user"].clone(), json!({"token": "guess"})] {
        way_in(&case, "nobody", user);
        assert!(failed(get("nobody", "/api")).contains("must be logged in"));
    }
    let audit = logged(
        &case.layout.logs("hub").join("farside.log"),
        "audit user=\"system:serviceaccount:people:stranger\"",
    )
    .await;
    assert!(audit.lines().any(|line| line.contains("people:stranger")
        && line.contains("site=\"default/site-1\"")
        && line.ends_with("status=403")));
}

#[tokio::test]
async fn a_sites_credential_opens_that_site_alone_and_rotates() {
    let case = Case::new("rotation").await;
    case.farside("site import rotation --from hub.kubeconfig");
    let name = ObjectRef::new(kinds::SECRET, "default", "rotation-kubeconfig");
    let mut secret = until(&case.hub, &name, |found| found.is_some()).await;
    std::fs::write(case.layout.kubeconfig("rotation"), data_value(&secret, "value").unwrap())
        .unwrap();
    let token = BASE64_STANDARD.decode(secret.text("/data/token").unwrap()).unwrap();
    way_in(&case, "borrowed", json!({"token": String::from_utf8(token).unwrap()}));
    assert!(failed(case.run("borrowed", "kubectl get --raw /api")).contains("another site's"));

    for still_works in [true, false] {
        let long_ago = json!({"metadata": {"annotations": {"farside.dev/rotated-at": "2020-01-01T00:00:00Z"}}});
        case.hub.merge_patch(&name, &long_ago).await.unwrap();
        secret =
            until(&case.hub, &name, |found| found.unwrap().body["data"] != secret.body["data"])
                .await;
        eventually("the proxy follows", async || {
            case.run("rotation", "kubectl get --raw /api").status.success() == still_works
        })
        .await;
    }
}

/// A replica that lacks a file's earlier pieces must say so, and not hang up on the sender.
#[tokio::test]
async fn a_refused_piece_of_an_upload_is_answered() {
    let case = Case::new("refused-piece").await;
    let proxy = farside_link::HubInfo::read(&case.hub).await.unwrap().proxy(&case.hub).unwrap();
    let digest = "0".repeat(64);
    let piece = farside_link::blobs::PIECE_BYTES;
    for (size, cause) in [(3 * piece, "a piece is out of order"), (1 << 50, "the file is over")] {
        let request = axum::http::Request::put(format!("/blobs/sha256:{digest}/{size}/{piece}"));
        let request = request.body(vec![0; piece as usize]).unwrap();
        let error = proxy.send(proxy.client().request_text(request)).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
