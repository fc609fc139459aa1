//! One site of three control nodes and a worker, from its first boot to the loss of a node.

use farside_api::site::{Role, SiteStatus};
use farside_api::{ObjectRef, kinds};
use farside_sandbox::{Options, Sandbox, set_power};
use serde_json::json;

use crate::harness::{Case, DedicatedSandbox, FARSIDE, eventually, failed, logged, until};
use crate::long::sandboxes::nodes::site;
use crate::manifests::*;

#[tokio::test]
#[ignore = "long; .ci/sandboxes runs it"]
async fn a_site_of_four_nodes_forms_and_outlives_one() {
    let dedicated = DedicatedSandbox::folder("four-nodes").await;
    let options = Options {
        folder: dedicated.layout.root().into(),
        sites: 1,
        nodes: 4,
        hubs: 1,
        executable: FARSIDE.into(),
    };
    let mut sandbox = Sandbox::launch(options).await.unwrap();
    sandbox.ready(|_| {}).await.unwrap();
    let case = Case::on(dedicated.layout, "spread", None).await;

    let roster =
        case.wait_for_ready(&site(), "Ready", "4 of 4").await.status::<SiteStatus>().unwrap().nodes;
    assert_eq!(case.hub.list(&kinds::REGISTRATION, "default", "").await.unwrap().len(), 4);
    let nodes = case.site.list(&farside_api::kinds::NODE, "", "").await.unwrap();
    assert_eq!(nodes.iter().filter(|node| node.conditions().is_true("Ready")).count(), 4);
    let [founder, second, _, worker] = [0, 1, 2, 3].map(|index| roster[index].name.as_str());
    for member in &roster {
        let folder = format!("site-1/{}", member.name);
        let is_control = member.role == Some(Role::Control);
        assert_eq!(is_control, member.name != worker);
        assert_eq!(case.layout.state(&folder).join("pki/kubernetes-ca.key").exists(), is_control);
        // The second machine's token has a static address.
        assert_eq!(case.layout.logs(&folder).join("dhcp.log").exists(), member.name != "node-2");
    }
    let resolver = case.layout.inside("site-1", "node-2").unwrap().join("etc/resolv.conf");
    assert_eq!(std::fs::read_to_string(resolver).unwrap(), "nameserver 10.99.0.1\n");
    logged(&case.layout.logs(&format!("site-1/{founder}")).join("etcd.log"), "promote member")
        .await;

    // A pod on the worker reaches one on a control node, by its Service's name.
    let on = |node: &str, name, container| {
        let placed = json!({"metadata": {"namespace": "spread"}, "spec": {"template": {"spec": {"nodeName": node}}}});
        merged(serde_json::from_str(&deployment(name, container)).unwrap(), placed)
    };
    let service = case
        .at_site(kinds::SERVICE, "server")
        .manifest(json!({"spec": {"selector": {"app": "server"}, "ports": [{"port": 80}]}}));
    let server = on(second, "server", json!({"command": ["httpd", "-f", "-h", "/etc"]}));
    for manifest in [service, server, on(worker, "client", json!({}))] {
        case.site.apply("test", &manifest).await.unwrap();
    }
    let reaches = async || {
        case.run(
            "site-1",
            "kubectl -n spread exec deploy/client -- wget -qO- http://server/hostname",
        )
        .stdout
        .starts_with(b"server-")
    };
    eventually("one pod reaches the other", &reaches).await;

    set_power(case.layout, &format!("site-1/{founder}"), false).await.unwrap();
    let map = case.at_site(kinds::CONFIG_MAP, "later").manifest(json!({}));
    eventually("another node carries the tunnel", async || {
        case.site.apply("test", &map).await.is_ok()
    })
    .await;
    case.wait_for_ready(&site(), "Degraded", &format!("{founder}: it has no tunnel")).await;
    assert!(
        failed(case.run("hub", &format!("farside site remove-node site-1 {second}")))
            .contains("quorum")
    );
    eventually("the others are Ready", async || {
        case.run("hub", &format!("farside site remove-node site-1 {founder}")).status.success()
    })
    .await;
    logged(&case.layout.logs(&format!("site-1/{second}")).join("etcd.log"), "removed member").await;
    case.wait_for_ready(&site(), "Degraded", "2 of 3 control nodes").await;

    case.farside(&format!("site remove-node site-1 {worker}"));
    logged(
        &case.layout.logs(&format!("site-1/{worker}")).join("agent.log"),
        "this node was revoked",
    )
    .await;
    for gone in [founder, worker] {
        until(&case.site, &ObjectRef::new(farside_api::kinds::NODE, "", gone), |found| {
            found.is_none()
        })
        .await;
    }
    sandbox.stop().await.unwrap();
}
