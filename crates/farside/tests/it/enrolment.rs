//! The hub's answers to nodes, asked with the real protocol; and the real agent's first steps.

use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicU8, Ordering};

use axum::body::Body;
use axum::http::{Request, header};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use farside_api::site::{Facts, Role, SiteStatus};
use farside_api::{ObjectRef, kinds};
use farside_link::http::{Stream, answer, post, send};
use farside_link::protocol::{Credential, EnrolRequest, HubError, Reason, path};
use farside_link::tls::{Pin, connect};
use farside_link::token::Token;
use farside_link::{NodeKey, dial};
use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use rustix::process::Signal;
use serde_json::json;

use crate::faults::{renewals, signal_hub};
use crate::harness::{Case, TIMEOUT, failed, logged, succeeded, until};

/// A machine that speaks the protocol and installs nothing.
pub struct TestNode {
    key: NodeKey,
    application: EnrolRequest,
}

impl TestNode {
    /// They all claim one host name and one firmware UUID.
    pub async fn new(case: &Case) -> Self {
        static MACHINES: AtomicU8 = AtomicU8::new(1);
        let release =
            case.hub.get(&ObjectRef::new(kinds::RELEASE, "", "sandbox")).await.unwrap().unwrap();
        let facts = json!({"hostname": "twin", "firmwareUuid": "0", "address": format!("10.0.0.{}", MACHINES.fetch_add(1, Ordering::Relaxed)), "agentDigest": release.at("/spec/agent/files/0/digest")});
        let facts: Facts = serde_json::from_value(facts).unwrap();
        Self {
            key: NodeKey::generate().unwrap(),
            application: EnrolRequest { facts, time: Timestamp::now() },
        }
    }

    pub async fn connect(&self, token: &str, certificate: Option<&str>) -> impl Stream + use<> {
        let enrolment = Token::find_in(token).unwrap().claims.enrolment;
        let stream = dial(&enrolment.endpoint, None).await.unwrap();
        let proof = self.key.proof(certificate).unwrap();
        connect(stream, Pin::Hub(enrolment.ca_hash), Some(proof)).await.unwrap()
    }

    pub async fn ask(
        &self,
        token: &str,
        mut request: Request<Body>,
    ) -> Result<Credential, HubError> {
        request
            .headers_mut()
            .insert(header::AUTHORIZATION, format!("Bearer {}", token.trim()).parse().unwrap());
        answer(send(self.connect(token, None).await, request).await.unwrap())
            .await
            .map_err(|error| error.downcast().unwrap())
    }

    pub async fn register(&self, site: &ObjectRef, token: &str) -> Result<Credential, HubError> {
        self.ask(token, post(&path(site, "registrations"), &self.application).unwrap()).await
    }
}

pub fn tunnel_request(site: &ObjectRef) -> Request<Body> {
    let request = Request::get(path(site, "tunnel")).header(header::CONNECTION, "upgrade");
    request.header(header::UPGRADE, "farside-tunnel/1").body(Body::empty()).unwrap()
}

pub fn token(case: &Case, site: &str, more: &str) -> String {
    case.farside(
        format!("site token {site} --hub-address {} {more}", case.layout.sites_endpoint().unwrap())
            .trim(),
    )
}

#[tokio::test]
async fn each_bad_request_is_refused_with_its_reason() {
    let case = Case::new("refusals").await;
    let site = case.object_ref(kinds::SITE);
    let mut node = TestNode::new(&case).await;
    for name in ["refusals", "refusals-other"] {
        case.farside(&format!("site create {name} --release sandbox --ha"));
    }
    let good = token(&case, case.name, "");
    let revoked = token(&case, case.name, "");
    case.farside(&format!(
        "site token refusals --revoke {}",
        Token::find_in(&revoked).unwrap().claims.id
    ));
    let [head, payload, signature] = good.trim().split('.').collect::<Vec<_>>()[..] else {
        panic!()
    };
    let claims = String::from_utf8(BASE64_URL_SAFE_NO_PAD.decode(payload).unwrap()).unwrap();
    let altered = BASE64_URL_SAFE_NO_PAD.encode(claims.replace("\"exp\":", "\"exp\":1"));
    node.application.time -= SignedDuration::from_hours(2);
    for (token, reason, words) in [
        (token(&case, case.name, "--valid-for 0s"), Reason::TokenExpired, "the node's clock is 2h"),
        (revoked, Reason::TokenRevoked, "was revoked"),
        (format!("{head}.{altered}.{signature}"), Reason::TokenAltered, "altered"),
        (format!("{head}.{payload}."), Reason::TokenUnsigned, "not signed"),
        (token(&case, "refusals-other", ""), Reason::WrongSite, "Site/default/refusals-other"),
    ] {
        let refusal = node.register(&site, &token).await.unwrap_err();
        assert!(refusal.reason == reason && refusal.message.contains(words), "{refusal}");
    }
    let oversized = post(&path(&site, "registrations"), &"x".repeat(70_000)).unwrap();
    assert_eq!(node.ask(&good, oversized).await.unwrap_err().reason, Reason::TooLarge);
    let tunnel = || tunnel_request(&site);
    assert_eq!(node.ask(&good, tunnel()).await.unwrap_err().reason, Reason::NotRegistered);

    let right = node.application.facts.agent_digest.take();
    assert_eq!(node.register(&site, &good).await.unwrap_err().release.unwrap().name, "sandbox");
    node.application.facts.agent_digest = right;
    node.register(&site, &good).await.unwrap();
    assert_eq!(node.ask(&good, tunnel()).await.unwrap_err().reason, Reason::CertificateInvalid);

    case.farside("site token refusals --revoke-all");
    let late = TestNode::new(&case).await;
    assert_eq!(late.register(&site, &good).await.unwrap_err().reason, Reason::TokenRevoked);
}

#[tokio::test]
async fn a_node_waits_for_approval_and_a_revoked_one_never_returns() {
    let case = Case::new("approval").await;
    case.farside("site create approval --release sandbox --ha --require-approval");
    let site = case.object_ref(kinds::SITE);
    let token = token(&case, case.name, "");
    let node = TestNode::new(&case).await;
    assert_eq!(node.register(&site, &token).await.unwrap_err().reason, Reason::AwaitingApproval);
    case.wait_for_ready(&site, "Waiting", "0 of 3 admitted; 1 more must be approved").await;
    case.farside("site approve approval twin");
    case.wait_for_ready(&site, "Waiting", "1 of 3 admitted").await;
    let renew = || post(&path(&site, "certificate"), &()).unwrap();
    node.ask(&token, renew()).await.unwrap();

    case.farside("site remove-node approval twin");
    case.wait_for_ready(&site, "Waiting", "0 of 3 admitted").await;
    assert_eq!(node.ask(&token, renew()).await.unwrap_err().reason, Reason::Revoked);
    case.hub.delete(&node.key.id().registration(&site)).await.unwrap();
    assert_eq!(node.register(&site, &token).await.unwrap_err().reason, Reason::Revoked);
}

#[tokio::test]
async fn roles_survive_races_repeats_a_flood_and_a_restart() {
    let case = Case::alone("roles").await;
    case.farside("site create roles --release sandbox --ha");
    let site = case.object_ref(kinds::SITE);
    let token = token(&case, case.name, "");
    let nodes = join_all((0..5).map(|_| TestNode::new(&case))).await;
    let register = async |nodes: &[TestNode]| {
        let thrice =
            nodes.iter().flat_map(|node| [node; 3]).map(|node| node.register(&site, &token));
        join_all(thrice).await.into_iter().for_each(|outcome| drop(outcome.unwrap()));
    };
    let roster = async |count| {
        let found =
            until(&case.hub, &site, |found| found.unwrap().items("/status/nodes").len() >= count)
                .await;
        found.status::<SiteStatus>().unwrap().nodes
    };
    register(&nodes[..2]).await;
    case.wait_for_ready(&site, "Waiting", "2 of 3 admitted").await;
    assert!(roster(2).await.iter().all(|member| member.role.is_none()));
    register(&nodes).await;
    let first = roster(5).await;
    assert_eq!(
        first.iter().map(|member| member.role.unwrap()).collect::<Vec<_>>(),
        [[Role::Control; 3].as_slice(), &[Role::Worker; 2]].concat()
    );

    let theirs = ObjectRef::new(kinds::SITE, "kube-public", case.name);
    case.hub.apply("test", &theirs.manifest(json!({"spec": {}}))).await.unwrap();
    case.wait_for_ready(&theirs, "Waiting", "").await;
    let flood = async {
        loop {
            let outcomes = join_all((0..50).map(|_| nodes[0].register(&site, &token))).await;
            if let Some(refusal) = outcomes.into_iter().find_map(Result::err) {
                break refusal;
            }
        }
    };
    let refusal = tokio::time::timeout(TIMEOUT, flood).await.unwrap();
    assert_eq!(refusal.reason, Reason::TooManyRequests);
    assert!(refusal.retry_after.is_some_and(|pause| !pause.is_zero()), "{refusal:?}");
    // Another tenant at the same address is still heard out.
    for outcome in join_all((0..50).map(|_| nodes[0].register(&theirs, &token))).await {
        assert_eq!(outcome.unwrap_err().reason, Reason::WrongSite);
    }
    case.hub.delete(&theirs).await.unwrap();
    signal_hub(&case, Signal::KILL);
    renewals(&case, 2).await;
    register(&nodes).await;
    assert_eq!(roster(5).await, first);
    assert_eq!(
        case.hub
            .list(&kinds::REGISTRATION, "default", "farside.dev/site=roles")
            .await
            .unwrap()
            .len(),
        5
    );

    case.farside("site delete roles");
    for name in [nodes[0].key.id().registration(&site), case.object_ref(kinds::WORKLOAD_CLUSTER)] {
        until(&case.hub, &name, |found| found.is_none()).await;
    }
    renewals(&case, 1).await;
}

/// The real agent, on this machine's loopback. Its site needs three nodes, so it gets no orders.
fn agent(case: &Case) -> tokio::process::Child {
    let line = format!("farside agent --interface lo --state-dir {}", case.file("state").display());
    case.start("hub", &line, &case.file("command.log"))
}

#[tokio::test]
async fn the_agent_takes_a_typed_token_and_refuses_an_altered_blob() {
    let case = Case::new("blobs").await;
    let new_agent = format!("#!/bin/sh\n{}", "# The agent of the next release.\n".repeat(100));
    std::fs::write(case.file("agent"), &new_agent).unwrap();
    case.farside("release keygen blobs.key");
    case.farside("release build blobs --dir blobs --agent blobs-agent --agent-version 9.9");
    assert!(failed(case.run("hub", "farside release push --dir blobs")).contains("is not signed"));
    case.farside("release sign --dir blobs --key blobs.key");
    case.farside("release push --dir blobs");
    let name = ObjectRef::new(kinds::RELEASE, "", "blobs");
    let changed = case.hub.merge_patch(&name, &json!({"spec": {"etcd": {"version": "4"}}})).await;
    assert!(changed.unwrap_err().to_string().contains("cannot be changed"));

    case.farside("site create blobs --release blobs --ha");
    let pasted: Vec<_> = token(&case, case.name, "")
        .as_bytes()
        .chunks(40)
        .map(|line| [b"  ", line, b"\r\n"].concat())
        .collect();
    std::fs::write(case.file("typed"), pasted.concat()).unwrap();
    let mut enrol = std::process::Command::new(crate::harness::FARSIDE);
    enrol
        .args(["site", "enrol", "--state-dir"])
        .arg(case.file("state"))
        .stdin(std::fs::File::open(case.file("typed")).unwrap());
    assert!(succeeded(enrol.output().unwrap()).contains("Site/default/blobs"));

    let hex = farside_api::sha256_hex(new_agent.as_bytes());
    std::fs::write(
        case.layout.state("hub").join("hub/releases/v1/sha256").join(&hex),
        new_agent.replace("next", "evil"),
    )
    .unwrap();
    let mut refusing = agent(&case);
    assert!(
        logged(&case.file("command.log"), "damaged or was altered")
            .await
            .contains("needs the agent 9.9")
    );
    refusing.kill().await.unwrap();
    assert!(!case.file("state/bin/farside").exists());

    // Pushing again mends the store. The hub's first half is then spoilt, so only a resume passes.
    case.farside("release push --dir blobs");
    let stored = case.layout.state("hub").join("hub/releases/v1/sha256").join(&hex);
    assert_eq!(std::fs::read_to_string(&stored).unwrap(), new_agent);
    std::fs::write(stored, new_agent.replacen("next", "evil", 1)).unwrap();
    std::fs::write(case.file(&format!("state/blobs/v1/sha256/{hex}.partial")), &new_agent[..1000])
        .unwrap();
    assert!(agent(&case).wait().await.unwrap().success());
    assert_eq!(std::fs::read_to_string(case.file("state/bin/farside")).unwrap(), new_agent);
}

#[tokio::test]
async fn the_agent_reads_guestinfo_and_trusts_only_what_its_token_pins() {
    let case = Case::new("pins").await;
    case.farside("site create pins --release sandbox --ha");
    case.farside("release keygen pins.key");
    let tool = case.file("bin/vmware-rpctool");
    std::fs::create_dir_all(case.file("bin")).unwrap();
    std::fs::write(
        &tool,
        "#!/bin/sh\n[ \"$1\" = 'info-get guestinfo.farside.token' ] && /bin/cat pins-guestinfo\n",
    )
    .unwrap();
    std::fs::set_permissions(tool, std::fs::Permissions::from_mode(0o755)).unwrap();
    std::fs::write(
        case.file("guestinfo"),
        token(&case, case.name, "--format guestinfo --release-key pins.key.pub"),
    )
    .unwrap();
    let _agent = agent(&case);
    logged(&case.file("command.log"), "the Release sandbox is signed by ed25519:").await;

    let impostor = case.origin.secure_url("").unwrap().0;
    let elsewhere = format!(
        "site token pins --hub-address {}",
        impostor.trim_start_matches("https://").trim_end_matches('/')
    );
    std::fs::write(case.file("guestinfo"), case.farside(&elsewhere)).unwrap();
    assert!(
        !logged(&case.file("command.log"), "it is not the hub that made the token")
            .await
            .contains("eyJ")
    );
    assert!(!case.file("state/bin/farside").exists());
}
