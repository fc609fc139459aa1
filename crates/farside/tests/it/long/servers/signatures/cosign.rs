//! A registry with a tag for each way of signing, or failing to.

use std::path::PathBuf;

use farside_api::{Digest, kinds};
use serde_json::{Value, json};

use super::sigstore::PrivateSigstore;
use super::{SignedSources, VERIFIED};
use crate::harness::{Case, free_port, succeeded};
use crate::long::servers::{command, folder, read, secret, serve};
use crate::manifests::*;

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct SigningRegistry {
    pub address: String,
    folder: PathBuf,
    _server: tokio::process::Child,
}

impl SigningRegistry {
    pub async fn start(case: &Case) -> Self {
        let folder = folder(case, &[("app/a.yaml", config_map("a", "1"))]);
        let port = free_port();
        let address = format!("127.0.0.1:{port}");
        let storage = json!({"filesystem": {"rootdirectory": folder.join("store")}});
        let settings = json!({"version": 0.1, "storage": storage, "http": {"addr": address}});
        std::fs::write(folder.join("registry.yml"), settings.to_string()).unwrap();
        let _server =
            serve(command(&folder, "docker-registry serve registry.yml"), &folder, port).await;
        let registry = Self { address, folder, _server };
        for key in ["ours", "stranger"] {
            registry.cosign(&format!("generate-key-pair --output-key-prefix={key}"));
        }
        registry
    }

    fn cosign(&self, line: &str) {
        let mut cosign = command(&self.folder, &format!("cosign {line}"));
        succeeded(cosign.env("COSIGN_PASSWORD", "").output().unwrap());
    }

    /// With no service but the registry. `as_bundle` is the format of cosign 3.
    pub fn sign(&self, reference: &str, key: &str, as_bundle: bool) {
        let offline = "--yes --use-signing-config=false --tlog-upload=false --allow-http-registry";
        self.cosign(&format!(
            "sign {offline} --new-bundle-format={as_bundle} --key={key}.key {}/{reference}",
            self.address
        ));
    }

    async fn digest(&self, tag: &str) -> Digest {
        let mut registry = farside_fetch::Fetcher::default()
            .registry(&format!("{}/files", self.address), true, None)
            .unwrap();
        Digest::sha256(&registry.manifest(tag).await.unwrap().0)
    }

    /// Attaches a keyless signature of the manifest `signed` to the manifest `tag`.
    async fn sign_keyless(&self, sigstore: &PrivateSigstore, tag: &str, signed: &str) {
        let image = json!({"docker-manifest-digest": self.digest(signed).await});
        let critical = json!({"identity": {"docker-reference": "files"}, "image": image, "type": "cosign container image signature"});
        let payload = json!({"critical": critical}).to_string().into_bytes();
        let descriptor = |media_type: &str, blob: &[u8]| json!({"mediaType": media_type, "digest": Digest::sha256(blob), "size": blob.len()});
        let mut layer = descriptor("application/vnd.dev.cosign.simplesigning.v1+json", &payload);
        layer["annotations"] = sigstore.sign(&payload);
        let config = descriptor("application/vnd.oci.image.config.v1+json", b"{}");
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_TYPE, "config": config, "layers": [layer]});
        let tag = format!("sha256-{}.sig", self.digest(tag).await.hex());
        let registry = farside_fetch::Fetcher::default()
            .registry(&format!("{}/files", self.address), true, None)
            .unwrap();
        registry
            .push(&tag, vec![payload, b"{}".into()], MANIFEST_TYPE, manifest.to_string().as_bytes())
            .await
            .unwrap();
    }

    pub async fn sources(&self, case: &Case) -> SignedSources {
        for tag in [
            "unsigned",
            "v2",
            "v3",
            "stranger-v2",
            "stranger-v3",
            "keyless",
            "copied",
            "other-root",
        ] {
            let path = self.folder.join("app");
            let flags = format!("--path {} --source here --revision {tag}", path.display());
            succeeded(
                case.flux(&format!("push artifact oci://{}/files:{tag} {flags}", self.address))
                    .await,
            );
        }
        for (tag, key) in [
            ("v2", "ours"),
            ("v3", "ours"),
            ("stranger-v2", "stranger"),
            ("stranger-v3", "stranger"),
        ] {
            self.sign(&format!("files:{tag}"), key, tag.ends_with("v3"));
        }
        let sigstore = PrivateSigstore::new();
        self.sign_keyless(&sigstore, "keyless", "keyless").await;
        self.sign_keyless(&sigstore, "copied", "keyless").await;
        self.sign_keyless(&PrivateSigstore::new(), "other-root", "other-root").await;

        let [keys, root] = ["keys", "root"].map(|name| format!("{}-{name}", case.name));
        let secrets = vec![
            secret(
                &keys,
                json!({"ours.pub": read(self.folder.join("ours.pub")), "notes": "not a key"}),
            ),
            secret(&root, json!({"trusted_root.json": sigstore.trusted_root().to_string()})),
        ];
        let spec = |tag: &str, verify: Value| {
            let verify = merged(json!({"provider": "cosign"}), verify);
            json!({"url": format!("oci://{}/files", self.address), "insecure": true, "ref": {"tag": tag}, "verify": verify})
        };
        let by_key = |tag| spec(tag, json!({"secretRef": {"name": keys}}));
        let keyless = |tag, issuer: &str, subject: &str| {
            let identities = json!([{"issuer": "^other$", "subject": ".*"}, {"issuer": issuer, "subject": subject}]);
            spec(
                tag,
                json!({"trustedRootSecretRef": {"name": root}, "matchOIDCIdentity": identities}),
            )
        };
        let refused = "SourceVerified=False/VerificationError";
        let specs = vec![
            (by_key("v2"), VERIFIED),
            (by_key("v3"), VERIFIED),
            (by_key("unsigned"), refused),
            (by_key("stranger-v2"), refused),
            (by_key("stranger-v3"), refused),
            (by_key("keyless"), refused),
            (keyless("keyless", "^https://issuer.example$", "^ci@example.org$"), VERIFIED),
            (keyless("keyless", "^https://issuer.example$", "^other@"), refused),
            (keyless("keyless", "^https://other", ".*"), refused),
            (keyless("other-root", ".*", ".*"), refused),
            (keyless("v2", ".*", ".*"), refused),
            (keyless("v3", ".*", ".*"), refused),
            (keyless("copied", ".*", ".*"), refused),
        ];
        SignedSources { kind: kinds::OCI_REPOSITORY, secrets, specs }
    }
}
