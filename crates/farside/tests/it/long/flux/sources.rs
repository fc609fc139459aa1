//! Sources on both sides.

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::kinds;
use serde_json::json;

use super::kustomizations::APPLIED;
use super::pair::Pair;
use super::releases::{INSTALLED, UPGRADED, templates};
use crate::harness::{free_port, succeeded};
use crate::long::servers::signatures::{SignedSources, cosign, git};
use crate::long::servers::{command, folder, secret, serve};
use crate::manifests::*;

const FETCHED: &str = "Ready=True/Succeeded";

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn each_kind_of_git_reference_is_resolved() {
    let pair = Pair::new("s-git").await;
    let origin = &pair.engine.origin;
    let mut commits = Vec::new();
    for tag in ["v1.0.0", "1.1.0", "2.0.0-rc.1", "v2", "8123456"] {
        let files = [
            ("a.yaml", config_map("a", tag)),
            ("b.yaml", config_map("b", tag)),
            ("c.yaml", config_map("c", tag)),
            (".sourceignore", "c.yaml".into()),
        ];
        commits.push(origin.commit("git/s-git", "main", &tree(&files)).unwrap());
        origin.tag("git/s-git", tag, commits.last().unwrap()).unwrap();
    }
    let url = origin.url("git/s-git");
    let name = pair.apply(kustomization(pair.name, json!({}))).await;
    for (reference, expected) in [
        (json!({"branch": "main"}), FETCHED),
        (json!({"tag": "v1.0.0"}), FETCHED),
        (json!({"semver": ">=1.0.0"}), FETCHED),
        (json!({"semver": ">=1.0.0-0"}), FETCHED),
        (json!({"name": "refs/heads/main"}), FETCHED),
        (json!({"branch": "main", "commit": commits[1]}), FETCHED),
        (json!({"branch": "absent"}), "Ready=False/GitOperationFailed"),
    ] {
        pair.source(&kinds::GIT_REPOSITORY, json!({"url": url, "ref": reference}), expected).await;
    }
    // A user with no password is what Azure DevOps gives people to copy.
    let spec =
        json!({"url": url.replace("//", "//team@"), "ref": {"branch": "main"}, "ignore": "b.yaml"});
    pair.source(&kinds::GIT_REPOSITORY, spec, FETCHED).await;
    pair.compare(&name, APPLIED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_helm_repository_takes_a_login_and_a_ca() {
    let pair = Pair::new("s-helm").await;
    let origin = &pair.engine.origin;
    origin.publish_chart("charts/s-helm", &chart("1.0.0", &templates())).unwrap();
    let login = BASE64_STANDARD.encode("user:right-horse");
    origin.protect("charts/s-helm", &format!("Basic {login}")).unwrap();
    let (url, authority) = origin.secure_url("charts/s-helm").unwrap();
    let spec = json!({"url": url, "secretRef": {"name": pair.name}, "certSecretRef": {"name": "s-helm-ca"}, "passCredentials": true, "timeout": "30s"});
    pair.apply(secret("s-helm-ca", json!({"ca.crt": authority}))).await;
    pair.source(&kinds::HELM_REPOSITORY, spec.clone(), "Ready=False/AuthenticationFailed").await;
    pair.apply(secret(pair.name, json!({"username": "user", "password": "right-horse"}))).await;
    pair.source(&kinds::HELM_REPOSITORY, spec, FETCHED).await;
    let name = pair.apply(release(pair.name, json!({}))).await;
    pair.compare(&name, INSTALLED).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn a_registry_gives_manifests_and_charts() {
    let pair = Pair::new("s-oci").await;
    let case = &pair.engine;
    let folder =
        folder(case, &[("app/a.yaml", config_map("a", "1")), ("app/broken.yaml", "[".into())]);
    let port = free_port();
    let registry = format!("127.0.0.1:{port}");
    let settings = json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": folder.join("store")}}, "http": {"addr": registry}});
    std::fs::write(folder.join("registry.yml"), settings.to_string()).unwrap();
    let _server =
        serve(command(&folder, "docker-registry serve registry.yml"), &folder, port).await;
    for tag in ["1.0.0", "1.2.0", "2.0.0-rc.1"] {
        let path = folder.join("app");
        let push = format!(
            "push artifact oci://{registry}/files:{tag} --path {} --source here --revision {tag}",
            path.display()
        );
        succeeded(case.flux(&push).await);
    }
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let manifests = format!("http://{registry}/v2/files/manifests");
    let media_type = "application/vnd.oci.image.manifest.v1+json";
    let response = client.get(format!("{manifests}/1.0.0")).header("accept", media_type).send();
    let manifest = response.await.unwrap().bytes().await.unwrap();
    let digest = farside_api::Digest::sha256(&manifest);
    let index_type = "application/vnd.oci.image.index.v1+json";
    let index = json!({"schemaVersion": 2, "mediaType": index_type, "manifests": [{"mediaType": media_type, "digest": digest, "size": manifest.len()}]});
    let put = client.put(format!("{manifests}/index")).header("content-type", index_type);
    put.body(index.to_string()).send().await.unwrap().error_for_status().unwrap();

    let source = |path: &str, rest| {
        merged(json!({"url": format!("oci://{registry}/{path}"), "insecure": true}), rest)
    };
    for (reference, expected) in [
        (json!({"semver": "*"}), FETCHED),
        (json!({"semver": ">=0.0.0-0", "semverFilter": "-rc"}), FETCHED),
        (json!({"digest": digest}), FETCHED),
        (json!({"tag": "absent"}), "Ready=False/OCIArtifactPullFailed"),
        (json!({"tag": "index"}), FETCHED),
    ] {
        let spec = source("files", json!({"ref": reference, "ignore": "broken.*"}));
        pair.source(&kinds::OCI_REPOSITORY, spec, expected).await;
    }
    let name =
        pair.apply(kustomization(pair.name, json!({"sourceRef": {"kind": "OCIRepository"}}))).await;
    pair.compare(&name, APPLIED).await;
    pair.delete(&name).await;

    case.origin.publish_chart("charts/s-oci", &chart("1.0.0", &templates())).unwrap();
    succeeded(case.run(
        "hub",
        &format!(
            "helm push origin/charts/s-oci/app-1.0.0.tgz oci://{registry}/charts --plain-http"
        ),
    ));
    let repository = source("charts", json!({"type": "oci"}));
    pair.apply(object(&kinds::HELM_REPOSITORY, pair.name, json!({"spec": repository}))).await;
    let name = pair.apply(release(pair.name, json!({}))).await;
    pair.compare(&name, INSTALLED).await;
    let layer = json!({"mediaType": "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "operation": "copy"});
    let spec = source("charts/app", json!({"ref": {"tag": "1.0.0"}, "layerSelector": layer}));
    pair.source(&kinds::OCI_REPOSITORY, spec, FETCHED).await;
    let spec = json!({"chart": null, "chartRef": {"kind": "OCIRepository", "name": pair.name}});
    pair.edit(&name, spec, UPGRADED).await;
}

async fn compare_signed(pair: &Pair, sources: SignedSources) {
    for secret in sources.secrets {
        pair.apply(secret).await;
    }
    for (spec, expected) in sources.specs {
        // Flux does not check which manifest a signature of cosign 2 is for.
        if spec["ref"]["tag"] != "copied" {
            pair.delete(&pair.source(&sources.kind, spec, expected).await).await;
        }
    }
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn the_same_commits_and_tags_count_as_signed() {
    let pair = Pair::new("s-gpg").await;
    compare_signed(&pair, git::sources(&pair.engine)).await;
}

#[tokio::test]
#[ignore = "long; .ci/flux runs it"]
async fn the_same_manifests_count_as_signed() {
    let pair = Pair::new("s-cosign").await;
    let registry = cosign::SigningRegistry::start(&pair.engine).await;
    compare_signed(&pair, registry.sources(&pair.engine).await).await;
}
