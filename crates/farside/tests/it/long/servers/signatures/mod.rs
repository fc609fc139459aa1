//! Sources that gpg, ssh-keygen and cosign have signed. Each test's table also runs against Flux.

pub mod cosign;
pub mod git;
mod sigstore;

use farside_api::{Kind, kinds};
use serde_json::{Value, json};

use crate::harness::{Case, has};
use crate::manifests::object;

pub const VERIFIED: &str = "SourceVerified=True/Succeeded";

/// Sources to try, the Secrets that they name, and the condition that each must get.
pub struct SignedSources {
    pub kind: Kind,
    pub secrets: Vec<Value>,
    pub specs: Vec<(Value, &'static str)>,
}

impl SignedSources {
    async fn check(self, case: &Case) {
        for secret in self.secrets {
            case.apply(secret).await;
        }
        for (mut spec, expected) in self.specs {
            spec["interval"] = "1h".into();
            let name = case.apply(object(&self.kind, case.name, json!({"spec": spec}))).await;
            let source = has(&case.hub, &name, expected, "").await;
            assert_eq!(source.at("/status/artifact").is_some(), expected == VERIFIED, "{spec}");
            case.delete(&name).await;
        }
    }
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_commit_or_a_tag_needs_a_valid_keys_signature() {
    let case = Case::new("signed-git").await;
    let sources = git::sources(&case);
    let spec = crate::manifests::merged(sources.specs[0].0.clone(), json!({"interval": "1h"}));
    sources.check(&case).await;

    // A key that is withdrawn counts for the revision that is stored already.
    let name = case.apply(object(&kinds::GIT_REPOSITORY, case.name, json!({"spec": spec}))).await;
    has(&case.hub, &name, VERIFIED, "").await;
    let keys = farside_api::ObjectRef::new(kinds::SECRET, "default", "signed-git-keys");
    case.hub.merge_patch(&keys, &json!({"data": {"team.asc": null}})).await.unwrap();
    case.wait_for_ready(&name, "InvalidCommitSignature", "Secret/default/signed-git-keys").await;
    case.hub.merge_patch(&keys, &json!({"stringData": {"team.asc": "hunter2"}})).await.unwrap();
    case.wait_for_ready(&name, "VerificationError", "team.asc in Secret").await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_manifest_or_a_chart_needs_cosigns_signature() {
    let case = Case::new("signed-oci").await;
    let registry = cosign::SigningRegistry::start(&case).await;
    registry.sources(&case).await.check(&case).await;

    let push = |version: &str| {
        let files = [("templates/a.yaml", crate::manifests::config_map("a", version))];
        case.origin
            .publish_chart("charts/signed-oci", &crate::manifests::chart(version, &files))
            .unwrap();
        let line = format!(
            "helm push origin/charts/signed-oci/app-{version}.tgz oci://{}/charts --plain-http",
            registry.address
        );
        crate::harness::succeeded(case.run("hub", &line));
    };
    push("1.0.0");
    let spec = json!({"type": "oci", "url": format!("oci://{}/charts", registry.address), "insecure": true});
    case.apply(object(&kinds::HELM_REPOSITORY, case.name, json!({"spec": spec}))).await;
    let verify = json!({"provider": "cosign", "secretRef": {"name": "signed-oci-keys"}});
    let name = case
        .apply(crate::manifests::release(case.name, json!({"chart": {"spec": {"verify": verify}}})))
        .await;
    case.wait_for_ready(&name, "VerificationError", "it is not signed").await;
    registry.sign("charts/app:1.0.0", "ours", true);
    case.wait_for_ready(&name, "InstallSucceeded", "").await;
    push("1.1.0");
    case.reconcile(&name).await;
    case.wait_for_ready(&name, "VerificationError", "it is not signed").await;
    assert_eq!(case.fetch(kinds::CONFIG_MAP, "a").await.text("/data/key"), Some("1.0.0"));
}
