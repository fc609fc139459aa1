//! Several hubs on one API server.

use axum::body::Body;
use axum::http::Request;
use farside_api::kinds;
use farside_api::rollout::{Outcome, Phase, Track};
use farside_link::tls::{self, Pin};
use farside_link::{HubAuthority, HubInfo, NodeKey, dial};
use farside_sandbox::set_power;
use serde_json::json;

use crate::faults::lease;
use crate::fleet::site;
use crate::harness::{Case, eventually, succeeded};
use crate::long::upgrades::dedicated_sandbox_with;

const SITES: [&str; 2] = ["site-1", "site-2"];

impl Case {
    /// The number of the replica that last won the Lease.
    async fn leader(&self) -> u16 {
        let held = self.hub.get(&lease()).await.unwrap().unwrap();
        let log = std::fs::read_to_string(self.layout.logs("hub").join("farside.log")).unwrap();
        let won =
            format!("holding the Lease identity={:?}", held.text("/spec/holderIdentity").unwrap());
        if log.contains(&won) { 1 } else { 2 }
    }

    /// Each site is reached through each replica, though only one has its tunnel.
    async fn is_reached_through_both(&self) {
        for (name, number) in SITES.iter().flat_map(|name| [(name, 1), (name, 2)]) {
            let [proxy, _] = self.layout.replica(number).unwrap();
            let exec = format!(
                "kubectl --server https://{proxy}/sites/default/{name} -n {} exec deploy/web -- echo {name}",
                self.name
            );
            eventually(&exec, async || {
                self.run(name, &exec).stdout == format!("{name}\n").as_bytes()
            })
            .await;
        }
    }
}

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn killing_either_of_two_in_a_rollout_loses_nothing() {
    let (case, _sandbox) = dedicated_sandbox_with("replicas", "--sites=2 --hubs=2", &[]).await;
    let set = json!({"selector": {}, "template": {"values": {"word": "0"}}});
    case.apply(case.app_set(set)).await;
    succeeded(case.watch());
    case.is_reached_through_both().await;

    // A node's certificate is from the same CA as a replica's.
    let node =
        |file| std::fs::read_to_string(case.layout.state("site-1/node-1").join(file)).unwrap();
    let proof =
        NodeKey::from_pem(&node("node.key")).unwrap().proof(Some(&node("node.crt"))).unwrap();
    let hash = HubAuthority::ca_hash(&HubInfo::read(&case.hub).await.unwrap().authority).unwrap();
    for proof in [Some(proof), None] {
        let stream = dial(&case.layout.replica(1).unwrap()[1], None).await.unwrap();
        let stream = tls::connect(stream, Pin::Hub(hash.clone()), proof).await.unwrap();
        let request = Request::get("/v1/lines").body(Body::empty()).unwrap();
        assert_eq!(farside_link::http::send(stream, request).await.unwrap().status(), 403);
    }

    let leader = case.leader().await;
    for (round, killed) in [(1, 3 - leader), (2, leader)] {
        let gate = format!("gate-{round}");
        let name = format!("hub-{killed}");
        let open = async |name| {
            let cluster = case.layout.connect(name).await.unwrap();
            let gate = case.at_site(kinds::CONFIG_MAP, &gate);
            eventually("the gate is open", async || {
                cluster.apply("test", &gate.manifest(json!({}))).await.is_ok()
            })
            .await;
        };
        open("site-1").await;
        case.set_values(json!({"word": round.to_string(), "gate": gate})).await;
        eventually("the second site is changing", async || {
            case.word_at("site-2").await == Some(round.to_string())
        })
        .await;
        let killed_at = std::time::Instant::now();
        set_power(case.layout, &name, false).await.unwrap();
        for site in SITES {
            eventually("kubectl works", async || {
                case.run(site, "kubectl get nodes").status.success()
            })
            .await;
        }
        eprintln!("with {name} down, kubectl reached both sites in {:.1?}", killed_at.elapsed());
        open("site-2").await;
        let status = case
            .until_rollout(&format!("replicas-{}", round + 1), |status| {
                status.phase == Some(Phase::Completed)
            })
            .await;
        assert_eq!((status.counts.succeeded, case.leader().await), (2, 3 - killed));
        for name in SITES {
            let assigned = case.assigned(Track::AppSet("replicas"), name).await.unwrap();
            assert_eq!((assigned.attempt, assigned.outcome), (round + 1, Some(Outcome::Succeeded)));
        }
        set_power(case.layout, &name, true).await.unwrap();
        case.is_reached_through_both().await;
    }
    let events =
        succeeded(case.run("hub", "kubectl get events --field-selector involvedObject.kind=Site"));
    assert!(!events.contains("Unknown"), "a site was called gone as it moved: {events}");

    // Whichever replica has its tunnel, the one that leads learns of its end.
    for name in SITES {
        set_power(case.layout, name, false).await.unwrap();
        case.wait_for_ready(&site(name), "Unknown", "no node has a tunnel").await;
    }
}
