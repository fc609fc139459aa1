//! Applications that are driven by their resources alone, and who may reach their packages.

use axum::http::Request;
use farside_api::app::AppState::*;
use farside_api::{Kind, ObjectRef, kinds};
use farside_cluster::{Cluster, ClusterError};
use farside_link::HubInfo;
use serde_json::json;

use super::{assert_contains, mute, values};
use crate::harness::{Case, succeeded, until};
use crate::manifests::*;

impl Case {
    /// An AppPackage that the hub fetches from the sandbox's origin.
    async fn offer(&self, name: &str, tarball: &str) -> ObjectRef {
        let served = self.layout.root().join("origin/charts").join(self.name);
        std::fs::create_dir_all(&served).unwrap();
        std::fs::copy(self.layout.root().join(tarball), served.join(name)).unwrap();
        let url = self.origin.url(&format!("charts/{}/{name}", self.name));
        self.apply(object(&kinds::APP_PACKAGE, name, json!({"spec": {"url": url}}))).await
    }
}

#[tokio::test]
async fn resources_alone_do_everything() {
    let case = Case::new("app-git").await;
    let rules = "behavior: {desired_state: applied}\nfarside: {pod_security: privileged, charts: [\
                 {name: web, system_overrides: {word: \"site.name + '/' + string(site.nodeCount) + '/' + site.addressFamilies[0]\"}}, \
                 {name: big, enabled: site.controlNodeCount > 1}]}";
    let parts = [("web", values(json!({"pod": true}))), ("big", json!({}))];
    let spec = json!({"package": "git-1", "site": "site-1", "overridesFrom": "app-git"});
    let app = case.apply(object(&kinds::APP, "app-git", json!({"spec": spec}))).await;
    case.wait_for_ready(&app, "Progressing", "waiting for AppPackage/default/git-1").await;
    let first = case.fluxed("1.0-1", rules, &parts);
    // It gets an object that is no release, which the next version lacks.
    let mut files =
        farside_manifest::Tree::unpack(&std::fs::read(case.layout.root().join(&first)).unwrap())
            .unwrap();
    files.retain(|path| path != "checksum.md5");
    files
        .insert(
            "fluxcd-manifests/base/kustomization.yaml",
            "namespace: app-git\nresources: [a.yaml]",
        )
        .unwrap();
    files.insert("fluxcd-manifests/base/a.yaml", config_map("p-extra", "plain")).unwrap();
    std::fs::write(case.layout.root().join(&first), files.pack().unwrap()).unwrap();
    let package = case.offer("git-1", &first).await;
    case.wait_for_ready(&app, "Progressing", "waiting for Secret/default/app-git").await;
    let secret = |text: &str| {
        object(&kinds::SECRET, "app-git", json!({"stringData": {"overrides.yaml": text}}))
    };
    case.apply(secret("")).await;
    case.wait_for_ready(&app, "Applied", "").await;
    assert_eq!(
        [case.word("web").await, case.word("big").await, case.word("extra").await],
        [Some("site-1/1/IPv4".into()), None, Some("plain".into())]
    );

    case.change(&app, json!({"overrides": [{"chart": "bgi", "enabled": true}]})).await;
    case.wait_for_ready(&app, "Refused", "has no chart bgi").await;
    case.apply(secret("[{chart: big, values: {word: hush}}]")).await;
    case.change(
        &app,
        json!({"overrides": [{"chart": "big", "enabled": true, "values": {"word": "loud"}}]}),
    )
    .await;
    let status = case.reaches(&app, Applied, "1.0-1").await;
    assert_eq!(case.word("big").await.unwrap(), "hush");

    let release = ObjectRef::new(kinds::HELM_RELEASE, "default", &status.releases[1].helm_release);
    let before = case.fetch(kinds::CONFIG_MAP, "p-big").await;
    case.hub.delete(&release).await.unwrap();
    until(&case.site, &before.object_ref(), |found| {
        found.is_some_and(|found| found.uid() != before.uid())
    })
    .await;
    case.wait_for_ready(&app, "Applied", "").await;
    let web = case.at_site(kinds::DEPLOYMENT, "p-web");
    for (selector, reason, words) in
        [(json!({"a": "b"}), "NotReady", "cannot be scheduled"), (json!(null), "Applied", "")]
    {
        case.site
            .merge_patch(&web, &json!({"spec": {"template": {"spec": {"nodeSelector": selector}}}}))
            .await
            .unwrap();
        case.wait_for_ready(&app, reason, words).await;
    }

    case.hub.delete(&package).await.unwrap();
    case.wait_for_ready(&package, "Progressing", "these Apps use it: app-git").await;
    case.offer(
        "git-2",
        &case.fluxed("2.0-1", rules, &[parts[0].clone(), parts[1].clone(), ("bad", mute())]),
    )
    .await;
    case.change(&app, json!({"package": "git-2"})).await;
    case.wait_for_ready(&app, "UpdateFailed", "1.0-1 is back").await;
    case.wait_for_ready(
        &case.offer("git-3", &case.fluxed("3.0-1", rules, &parts)).await,
        "Uploaded",
        "",
    )
    .await;
    assert_contains(
        &case.farside("app diff app-git apppackage/git-3"),
        &["own objects\n  - ConfigMap/app-git/p-extra"],
    );
    assert!(!case.farside("app override show app-git big").contains("hush"));
    case.change(&app, json!({"package": "git-3"})).await;
    case.reaches(&app, Applied, "3.0-1").await;
    until(&case.hub, &package, |found| found.is_none()).await;
    assert_eq!(case.word("extra").await, None);
    case.change(&app, json!({"state": "uploaded"})).await;
    case.reaches(&app, Uploaded, "3.0-1").await;
    assert_eq!(case.word("web").await, None);

    std::fs::write(case.file("junk"), "junk").unwrap();
    case.wait_for_ready(
        &case.offer("git-4", "app-git-junk").await,
        "UploadFailed",
        "not a readable .tar.gz",
    )
    .await;
    let store = case.layout.state("hub").join("hub/packages/default/v1/sha256");
    assert!(store.is_dir() && !store.join(farside_api::sha256_hex(b"junk")).exists());
    case.change(&app, json!({"package": "git-4"})).await;
    case.reaches(&app, UploadFailed, "3.0-1").await;
    case.delete(&app).await;
}

#[tokio::test]
async fn a_package_is_for_its_own_namespace_and_any_helm() {
    let case = Case::new("app-shelf").await;
    case.farside(&format!(
        "app upload --package-only {}",
        case.armada("1.0-1", "", &[("web", json!({}))])
    ));
    let name = "app-shelf-1.0-1-armada";
    let named = async |kind: Kind, suffix: &str| {
        case.hub
            .get(&ObjectRef::new(kind, "default", &format!("{name}{suffix}")))
            .await
            .unwrap()
            .unwrap()
    };
    let login = named(kinds::SECRET, "-app-charts").await;
    let repository = named(kinds::HELM_REPOSITORY, "-app-charts").await;
    let [authority, password] = ["ca.crt", "password"]
        .map(|key| String::from_utf8(farside_cluster::data_value(&login, key).unwrap()).unwrap());
    std::fs::write(case.file("ca.crt"), authority).unwrap();
    let show = |password: &str| {
        let url = repository.text("/spec/url").unwrap();
        case.run("hub", &format!("helm show values part --repo {url} --ca-file app-shelf-ca.crt --username charts --password {password}"))
    };
    assert_contains(&succeeded(show(&password)), &["word: chart"]);
    assert_contains(&crate::harness::failed(show("wrong")), &["401"]);

    case.apply(object(&Kind::new("v1", "ServiceAccount"), "app-stranger", json!({}))).await;
    let mut config = HubInfo::read(&case.hub).await.unwrap().config(&case.hub, None).unwrap();
    let token = succeeded(case.run("hub", "kubectl create token app-stranger"));
    config.auth_info = kube::config::AuthInfo {
        token: Some(token.trim().to_owned().into()),
        ..Default::default()
    };
    let stranger = Cluster::connect("the proxy", config).unwrap();
    let package = named(kinds::APP_PACKAGE, "").await;
    let path = format!("/packages/default/archives/{}", package.text("/spec/digest").unwrap());
    for request in [Request::get(format!("{path}/content")), Request::put(format!("{path}/1/0"))] {
        let answer =
            stranger.send(stranger.client().request_text(request.body(Vec::new()).unwrap())).await;
        assert!(matches!(answer, Err(ClusterError::Refused { code: 403, .. })), "{answer:?}");
    }
    // Knowing its digest gives another namespace nothing.
    case.apply(object(&kinds::NAMESPACE, case.name, json!({}))).await;
    let copy = json!({"metadata": {"namespace": case.name}, "spec": package.body["spec"]});
    case.wait_for_ready(
        &case.apply(object(&kinds::APP_PACKAGE, "copy", copy)).await,
        "Progressing",
        "store lacks the archive",
    )
    .await;
}
