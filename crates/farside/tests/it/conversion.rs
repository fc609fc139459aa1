//! NFDeployment's two versions, offline and through real API servers.

use farside_api::{Object, ObjectRef, kinds, nephio_crds};
use farside_artifacts::Program;
use farside_cluster::{Cluster, drop_nulls};
use farside_manifest::read_inputs;
use serde_json::{Value, json};

use crate::bare::Bare;
use crate::harness::{Case, eventually, failed, logged, pinned, succeeded, until};
use crate::manifests::*;
use crate::offline::{data, farside};

/// Every choice of the fields that v1alpha2 lacks, with each of their own fields.
fn generated() -> Vec<Value> {
    let address = json!({"address": "10.0.0.3/24", "gateway": "10.0.0.1"});
    let bgp = json!({"routerID": "10.0.0.3", "autonomousSystem": 4_200_000_000_u32, "bgpNeighbors": [{"address": "::1", "name": "n3", "peerAS": 1}]});
    let network = json!({"name": "vpc", "interfaces": ["n3"], "peers": [{"name": "é", "ipv6": address}], "dataNetworks": [{"name": "a", "pool": [{"prefix": "10.1.0.0/16"}]}], "bgp": bgp});
    let parts = [
        json!({"capacity": {"maxUplinkThroughput": "1.5G", "maxDownlinkThroughput": 5, "maxSessions": 1, "maxSubscribers": 0, "maxNFConnections": 70_000}}),
        json!({"interfaces": [{"name": "n3", "ipv4": address, "vlanID": 100}], "parametersRefs": null}),
        json!({"networkInstances": [network], "provider": "upf.example.org"}),
    ];
    let spec = |choice: usize| {
        (0..3)
            .filter(|bit| choice >> bit & 1 == 1)
            .fold(json!({}), |all, bit| merged(all, parts[bit].clone()))
    };
    (0..8)
        .map(|choice| {
            object(
                &kinds::NF_DEPLOYMENT_V1ALPHA1,
                &format!("made-{choice}"),
                json!({"spec": spec(choice)}),
            )
        })
        .collect()
}

fn plain(mut value: Value) -> Value {
    drop_nulls(&mut value);
    value
}

fn go_there_and_back_offline(objects: &[Value]) {
    let newer = data("nf convert -f - --to v1alpha2 -o json", &json!(objects).to_string());
    for converted in newer.as_array().unwrap() {
        assert!(
            converted["apiVersion"] == "workload.nephio.org/v1alpha2"
                && converted["spec"]["interfaces"].is_null()
        );
    }
    // By way of the YAML that it prints unless asked otherwise.
    let older = succeeded(farside("nf convert -f - --to v1alpha1", &newer.to_string()));
    assert_eq!(plain(data("nf convert -f - --to v1alpha1 -o json", &older)), plain(json!(objects)));
}

/// Puts each object in the namespace `default`, under a name of its own.
fn with_placement(objects: &[Value]) -> Vec<Value> {
    let place = |(index, object): (usize, &Value)| {
        merged(
            object.clone(),
            json!({"metadata": {"namespace": "default", "name": format!("nf-{index}")}}),
        )
    };
    objects.iter().enumerate().map(place).map(plain).collect()
}

async fn is_intact(cluster: &Cluster, objects: &[Value]) {
    for original in objects {
        let found = cluster.get(&ObjectRef::from_manifest(original)).await.unwrap().unwrap();
        assert_eq!(found.body["spec"], original["spec"]);
        assert_eq!(json!(found.metadata.annotations), original["metadata"]["annotations"]);
    }
}

/// `crd` is v1alpha1 alone, as Nephio installs it.
async fn are_adopted_whole(name: &str, crd: Value, objects: &[Value]) {
    let bare = Bare::start(name).await;
    let objects = with_placement(objects);
    let cluster = &bare.cluster;
    cluster.apply("nephio", &plain(crd.clone())).await.unwrap();
    cluster.await_crd(&crd).await.unwrap();
    for original in &objects {
        cluster.apply("nephio", original).await.unwrap();
    }
    let first = ObjectRef::from_manifest(&objects[0]);
    let status = json!({"status": {"observedGeneration": 1}});
    cluster.merge_patch_status(&first, &status).await.unwrap();
    assert!(failed(bare.farside("install")).contains("`farside install --adopt-crds`"));
    assert!(
        succeeded(bare.farside("install --adopt-crds"))
            .contains(&format!("with {} objects", objects.len()))
    );
    // Nephio's own controllers need no webhook until a hub has one.
    cluster
        .merge_patch(&first, &json!({"metadata": {"labels": {"still": "written"}}}))
        .await
        .unwrap();

    let (mut hub, log) = bare.start_hub("--engine off");
    logged(&log, "the engine is off").await;
    assert!(succeeded(bare.farside("install")).contains("the hub converts"));
    is_intact(cluster, &objects).await;
    hub.kill().await.unwrap();
    let stored = cluster.list(&kinds::NF_DEPLOYMENT, "default", "").await.unwrap();
    assert_eq!((stored.len(), &stored[0].body["status"]), (objects.len(), &status["status"]));

    // On another port, with another certificate.
    let (_hub, log) = bare.start_hub("--engine off");
    logged(&log, "the engine is off").await;
    eventually("v1alpha1 is served again", async || cluster.get(&first).await.is_ok()).await;
    is_intact(cluster, &objects).await;
    let copies: Vec<_> = objects
        .iter()
        .map(|original| {
            named(
                &format!("new-{}", original["metadata"]["name"].as_str().unwrap()),
                original.clone(),
            )
        })
        .collect();
    for copy in &copies {
        cluster.create(&Object::from_value(copy.clone()).unwrap()).await.unwrap();
    }
    is_intact(cluster, &copies).await;
}

fn older_crd() -> Value {
    let mut crd = nephio_crds().swap_remove(0);
    let older = merged(crd["spec"]["versions"][1].take(), json!({"storage": true}));
    merged(
        crd,
        json!({"metadata": {"labels": null}, "spec": {"versions": [older], "conversion": null}}),
    )
}

#[tokio::test]
async fn generated_objects_lose_nothing() {
    go_there_and_back_offline(&generated());
    are_adopted_whole("adoption", older_crd(), &generated()).await;
}

#[tokio::test]
#[ignore = "needs FARSIDE_CORPUS, a folder that holds nephio/nfdeployments and nephio/crds"]
async fn corpus_conversion_loses_nothing() {
    let corpus =
        std::path::PathBuf::from(std::env::var_os("FARSIDE_CORPUS").unwrap()).join("nephio");
    let read = |path: &str| {
        read_inputs(&[corpus.join(path)])
            .unwrap()
            .into_iter()
            .map(|document| document.value)
            .collect::<Vec<_>>()
    };
    let objects = read("nfdeployments");
    assert_eq!(objects.len(), 8);
    go_there_and_back_offline(&objects);
    are_adopted_whole(
        "corpus-adoption",
        read("crds/workload.nephio.org_nfdeployments.yaml").remove(0),
        &objects,
    )
    .await;
}

#[tokio::test]
async fn a_crd_with_fields_that_ours_lacks_is_not_adopted() {
    let bare = Bare::start("no-adoption").await;
    let mut crd = plain(older_crd());
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["colour"] =
        json!({"type": "string"});
    let name = bare.cluster.apply("nephio", &crd).await.unwrap().object_ref();
    bare.cluster.await_crd(&crd).await.unwrap();
    let coloured = object(&kinds::NF_DEPLOYMENT_V1ALPHA1, "a", json!({"spec": {"colour": "red"}}));
    bare.cluster.apply("nephio", &with_placement(&[coloured])[0]).await.unwrap();
    assert!(
        failed(bare.farside("install --adopt-crds"))
            .contains("nf-0 would lose fields: v1alpha1 has no spec.colour")
    );
    assert_eq!(bare.cluster.get(&name).await.unwrap().unwrap().generation(), 1);
}

/// The hub serves the one webhook, and the site's operator the other.
#[tokio::test]
async fn an_edit_through_either_version_keeps_the_others_fields() {
    let case = Case::new("versions").await;
    for (cluster, namespace) in [(&case.hub, "default"), (&case.site, case.name)] {
        let [older, newer] = [kinds::NF_DEPLOYMENT_V1ALPHA1, kinds::NF_DEPLOYMENT]
            .map(|kind| ObjectRef::new(kind, namespace, case.name));
        let mut spec = plain(generated()[7]["spec"].clone());
        cluster.apply("one", &older.manifest(json!({"spec": spec}))).await.unwrap();
        cluster
            .merge_patch_status(&newer, &json!({"status": {"deployedCluster": "kept"}}))
            .await
            .unwrap();
        cluster
            .merge_patch_status(&older, &json!({"status": {"observedGeneration": 1}}))
            .await
            .unwrap();
        let status = cluster.get(&newer).await.unwrap().unwrap().body["status"].take();
        assert_eq!(status, json!({"deployedCluster": "kept", "observedGeneration": 1}));

        let selector = json!({"matchLabels": {"case": case.name}});
        cluster
            .apply("another", &newer.manifest(json!({"spec": {"selector": selector}})))
            .await
            .unwrap();
        spec["capacity"]["maxSessions"] = 2.into();
        cluster.apply("one", &older.manifest(json!({"spec": spec}))).await.unwrap();
        assert_eq!(cluster.get(&older).await.unwrap().unwrap().body["spec"], spec);
        let found = cluster.get(&newer).await.unwrap().unwrap();
        assert_eq!(
            found.body["spec"],
            json!({"provider": "upf.example.org", "selector": selector})
        );
        cluster.delete(&older).await.unwrap();
        until(cluster, &newer, |found| found.is_none()).await;
    }
}

#[tokio::test]
async fn an_object_too_deep_to_convert_spoils_no_list_and_loses_nothing() {
    let bare = Bare::start("deep-selector").await;
    let (_hub, log) = bare.start_hub("--engine off");
    logged(&log, "the engine is off").await;
    let kubeconfig = bare.folder.join("kubeconfig");
    let kubectl = pinned(Program::Kubectl).await;
    // As text, which serde_json could not read at these depths.
    let ask = |line: &str| {
        let mut command = std::process::Command::new(&kubectl);
        command.env("KUBECONFIG", &kubeconfig).env("HOME", &bare.folder).current_dir(&bare.folder);
        command.args(line.split(' ')).output().unwrap()
    };
    let at =
        |version| format!("/apis/workload.nephio.org/{version}/namespaces/default/nfdeployments");
    let older = at("v1alpha1");
    let newer = at("v1alpha2");
    bare.put(&with_placement(&generated()[7..])[0]).await;
    for (depth, is_whole) in [(100, true), (119, false), (200, false), (5000, false)] {
        let name = format!("deep-{depth}");
        let deep = format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
        let spec = json!({"provider": "p", "selector": "DEEP"});
        let text = object(&kinds::NF_DEPLOYMENT, &name, json!({"spec": spec})).to_string();
        std::fs::write(bare.folder.join(&name), text.replace(r#""DEEP""#, &deep)).unwrap();
        succeeded(ask(&format!("create --raw {newer} -f {name}")));

        let listed =
            bare.cluster.list(&kinds::NF_DEPLOYMENT_V1ALPHA1, "default", "").await.unwrap();
        assert_eq!(listed.last().unwrap().body["spec"], plain(generated()[7]["spec"].clone()));
        let patch = r#"--type merge -p {"spec":{"provider":"q"}}"#;
        let edit = ask(&format!("patch nfdeployments.v1alpha1.workload.nephio.org {name} {patch}"));
        if is_whole {
            succeeded(edit);
        } else {
            assert!(failed(edit).contains("change it as v1alpha2"));
            let part = succeeded(ask(&format!("get --raw {older}/{name}")));
            assert!(part.contains("conversion.farside.dev/partial"), "{part}");
        }
        assert!(succeeded(ask(&format!("get --raw {newer}/{name}"))).contains(&deep));
    }
}

#[test]
fn extracting_adds_an_nfconfig_and_bad_input_is_named() {
    let function = generated().remove(1);
    let other = object(&kinds::NAMESPACE, "core", json!({}));
    let all = data(
        "nf convert -f - --to v1alpha2 --extract -o json",
        &json!([function, other]).to_string(),
    );
    assert_eq!(
        all[0]["spec"],
        json!({"parametersRefs": [{"apiVersion": "workload.nephio.org/v1alpha1", "kind": "NFConfig", "name": "made-1-parameters"}]})
    );
    assert_eq!((&all[1]["spec"]["configRefs"][0]["spec"], &all[2]), (&function["spec"], &other));
    for (spec, says) in [
        (json!({"interfaces": [{"name": "a", "vlanid": 1}]}), "spec.interfaces.0.vlanid"),
        (json!({"capacity": 1}), "spec.capacity: invalid type"),
    ] {
        let error = failed(farside(
            "nf convert -f - --to v1alpha2",
            &merged(function.clone(), json!({"spec": spec})).to_string(),
        ));
        assert!(error.contains("NFDeployment/made-1") && error.contains(says), "{error}");
    }
}
