//! What nodes and tenants may send a hub, and through it an agent.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::Request;
use farside_api::kinds;
use farside_link::http::{accepted, send};
use farside_link::protocol::{Reason, path};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Cap;
use crate::enrolment::{TestNode, token, tunnel_request};
use crate::faults::hub_process;
use crate::harness::{Case, TIMEOUT, failed};
use crate::manifests::object;

fn endless() -> Body {
    let piece = Ok::<_, Infallible>(Bytes::from(vec![b' '; 1 << 20]));
    Body::from_stream(futures::stream::repeat(piece))
}

async fn a_node_sends_too_much(case: &Case) {
    case.farside(&format!("site create {} --release sandbox --ha", case.name));
    let site = case.object_ref(kinds::SITE);
    let token = token(case, case.name, "");
    let node = TestNode::new(case).await;
    let register = |body| {
        let request = Request::post(path(&site, "registrations"));
        request.header("authorization", format!("Bearer {}", token.trim())).body(body).unwrap()
    };
    let refusal = node.ask(&token, register(vec![b' '; (64 << 10) + 1].into())).await.unwrap_err();
    assert!(refusal.reason == Reason::TooLarge && refusal.message.contains("64 KiB"), "{refusal}");
    // Whoever sends on may be cut off before it reads the refusal.
    if let Ok(answer) = send(node.connect(&token, None).await, register(endless())).await {
        assert_eq!(answer.status(), 413);
    }

    let certificate = node.register(&site, &token).await.unwrap().certificate;
    let stream = node.connect(&token, Some(&certificate)).await;
    let opened = accepted(send(stream, tunnel_request(&site)).await.unwrap()).await.unwrap();
    let mut tunnel = TokioIo::new(hyper::upgrade::on(opened).await.unwrap());
    let mut piece = vec![0; 1 << 20];
    // The hub's first ping shows that the tunnel is up.
    tunnel.read_exact(&mut piece[..12]).await.unwrap();
    // Data that opens stream 1, of 4 GiB. As it keeps coming, the tunnel does not end for silence.
    tunnel.write_all(&[0, 0, 0, 1, 0, 0, 0, 1, 0xff, 0xff, 0xff, 0xff]).await.unwrap();
    let mut sent_mib = 0;
    while tunnel.write_all(&piece).await.is_ok() {
        sent_mib += 1;
        assert!(sent_mib < 100, "the hub takes the frame");
    }
}

async fn a_tenant_sends_too_much(case: &Case) {
    let spec = json!({"url": case.origin.url("git/none"), "interval": "1h", "ref": {"semver": "1 || ".repeat(100_000)}});
    let source = case.apply(object(&kinds::GIT_REPOSITORY, case.name, json!({"spec": spec}))).await;
    case.wait_for_ready(&source, "InvalidSpec", "spec.ref.semver: a version range may have 1,024")
        .await;
    case.delete(&source).await;

    let create = "kubectl create --raw /api/v1/namespaces/default/configmaps -f";
    std::fs::write(case.file("large"), vec![b' '; (8 << 20) + 1]).unwrap();
    let output = failed(case.run("site-1", &format!("{create} {}-large", case.name)));
    assert!(output.contains("RequestEntityTooLarge") && output.contains("8 MiB"), "{output}");
    // This too may be cut off before it reads why.
    failed(case.run_async("site-1", &format!("{create} /dev/zero")).await);
}

#[tokio::test]
async fn the_hub_and_an_agent_refuse_and_live_on() {
    let case = Case::alone("too-much").await;
    let processes = || [hub_process(&case), case.process("node-1", "agent").unwrap()];
    let before = processes();
    let _caps = before.map(Cap::on);
    let both = async {
        a_node_sends_too_much(&case).await;
        a_tenant_sends_too_much(&case).await;
    };
    tokio::time::timeout(TIMEOUT, both).await.unwrap();
    case.site.readiness().await.unwrap();
    assert_eq!(processes(), before);
    case.delete(&case.object_ref(kinds::SITE)).await;
}
