//! The engine against other projects' own servers and tools, which `.ci/servers` installs.

mod alertmanager;
mod brokers;
mod closed_networks;
mod collector;
mod collectors_on_pods;
mod deployment;
mod nats_input;
mod postgresql;
mod products;
mod s3;
pub mod signatures;
mod telemetry_operator;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use farside_api::kinds;
use farside_cluster::data_value;
use farside_node::{Authority, Identity};
use serde_json::{Value, json};

use crate::harness::{Case, eventually, free_port, succeeded, until};
use crate::manifests::*;

fn program(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("FARSIDE_SERVERS").unwrap()).join("bin").join(name)
}

pub fn command(folder: &Path, line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(program(words.next().unwrap()));
    command.args(words).current_dir(folder).env("HOME", folder);
    command
}

pub fn run(folder: &Path, line: &str) -> String {
    succeeded(command(folder, line).output().unwrap())
}

/// It runs until dropped.
pub async fn serve(mut command: Command, folder: &Path, port: u16) -> tokio::process::Child {
    command
        .stdout(Stdio::null())
        .stderr(std::fs::File::create(folder.join(format!("{port}.log"))).unwrap());
    let server = tokio::process::Command::from(command).kill_on_drop(true).spawn().unwrap();
    eventually("the server listens", async || {
        std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    })
    .await;
    server
}

pub fn folder(case: &Case, files: &[(&str, String)]) -> PathBuf {
    std::fs::create_dir_all(case.file("files")).unwrap();
    tree(files).write_to(&case.file("files")).unwrap();
    case.file("files")
}

pub fn read(file: impl AsRef<Path>) -> String {
    std::fs::read_to_string(file).unwrap()
}

pub fn secret(name: &str, data: Value) -> Value {
    object(&kinds::SECRET, name, json!({"stringData": data}))
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_registry_gives_manifests_and_charts() {
    let case = Case::new("registry").await;
    let folder =
        folder(&case, &[("app/a.yaml", config_map("a", "1")), ("app/broken.yaml", "[".into())]);
    let authority = Authority::open(&folder, "ca").unwrap();
    let [server, client] = [("server", vec!["127.0.0.1".into()]), ("client", Vec::new())]
        .map(|(name, names)| authority.issue(name, Identity::user(name), names).unwrap());
    // Two servers share one store: an open one to push to, and one that wants a certificate and a token.
    let open = free_port();
    let closed = free_port();
    let tls = json!({"certificate": server.certificate, "key": server.key, "clientcas": [folder.join("pki/ca.crt")]});
    let (realm, origin_authority) = case.origin.secure_url("charts/registry/token").unwrap();
    case.origin
        .protect(
            "charts/registry",
            &format!("Basic {}", BASE64_STANDARD.encode("user:right-horse")),
        )
        .unwrap();
    std::fs::write(case.layout.root().join("origin/charts/registry/token"), r#"{"token": "pass"}"#)
        .unwrap();
    let mut servers = Vec::new();
    for (port, rest) in [
        (open, json!({})),
        (
            closed,
            json!({"http": {"tls": tls}, "auth": {"silly": {"realm": realm, "service": "test"}}}),
        ),
    ] {
        let base = json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": folder.join("store")}}, "http": {"addr": format!("127.0.0.1:{port}")}});
        std::fs::write(folder.join(format!("{port}.yml")), merged(base, rest).to_string()).unwrap();
        servers.push(
            serve(command(&folder, &format!("docker-registry serve {port}.yml")), &folder, port)
                .await,
        );
    }
    for tag in ["1.0.0", "1.2.0", "2.0.0-rc.1"] {
        let push = format!(
            "push artifact oci://127.0.0.1:{open}/files:{tag} --path {} --source here --revision {tag}",
            folder.join("app").display()
        );
        succeeded(case.flux(&push).await);
    }
    let push = |version: &str, key: &str| {
        case.origin
            .publish_chart(
                "charts/pushed",
                &chart(version, &[("templates/b.yaml", config_map("b", key))]),
            )
            .unwrap();
        succeeded(case.run("hub", &format!("helm push origin/charts/pushed/app-{version}.tgz oci://127.0.0.1:{open}/charts --plain-http")));
    };
    push("1.0.0+edge", "one");

    let login = |password: &str| {
        let auths = json!({format!("https://127.0.0.1:{closed}/v1/"): {"auth": BASE64_STANDARD.encode(format!("user:{password}"))}});
        secret("registry", json!({".dockerconfigjson": json!({"auths": auths}).to_string()}))
    };
    let certificates = json!({"ca.crt": read(folder.join("pki/ca.crt")) + &origin_authority, "tls.crt": read(client.certificate), "tls.key": read(client.key)});
    case.apply(secret("registry-tls", certificates)).await;
    case.apply(login("wrong-horse")).await;
    let source = |kind: &farside_api::Kind, path: &str, spec: Value| {
        let access = json!({"url": format!("oci://127.0.0.1:{closed}/{path}"), "interval": "1h", "secretRef": {"name": "registry"}, "certSecretRef": {"name": "registry-tls"}});
        object(kind, case.name, json!({"spec": merged(access, spec)}))
    };
    let files = case
        .apply(source(
            &kinds::OCI_REPOSITORY,
            "files",
            json!({"ref": {"semver": "*"}, "ignore": "broken.*"}),
        ))
        .await;
    case.wait_for_ready(&files, "AuthenticationFailed", "401").await;
    case.apply(login("right-horse")).await;
    let applied =
        case.apply(kustomization(case.name, json!({"sourceRef": {"kind": "OCIRepository"}}))).await;
    let done = case.wait_for_ready(&applied, "ReconciliationSucceeded", "1.2.0@sha256:").await;
    let digest = done.text("/status/lastAppliedRevision").unwrap().split_once('@').unwrap().1;
    let pinned = format!("revision {digest}");
    for (reference, reason, words) in [
        (json!({"semver": ">=0.0.0-0", "semverFilter": "-rc"}), "Succeeded", "2.0.0-rc.1@"),
        (json!({"semver": null, "tag": "absent"}), "OCIArtifactPullFailed", "it has no absent"),
        (json!({"digest": digest}), "Succeeded", &pinned),
    ] {
        case.change(&files, json!({"ref": reference})).await;
        case.wait_for_ready(&files, reason, words).await;
    }
    case.delete(&applied).await;

    case.apply(source(&kinds::HELM_REPOSITORY, "charts", json!({"type": "oci"}))).await;
    let name = case
        .apply(release(case.name, json!({"chart": {"spec": {"version": "1.x", "interval": "1s"}}})))
        .await;
    case.wait_for_ready(&name, "InstallSucceeded", "app@1.0.0+edge").await;
    push("1.1.0", "two");
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@1.1.0").await;
    case.wait_for_ready(&case.apply(function(case.name)).await, "Ready", "").await;

    let layer = json!({"mediaType": "application/vnd.cncf.helm.chart.content.v1.tar+gzip", "operation": "copy"});
    let plain = json!({"url": format!("oci://127.0.0.1:{open}/charts/app"), "insecure": true, "secretRef": null, "ref": {"digest": null, "tag": "1.1.0"}, "layerSelector": layer});
    case.change(&files, plain).await;
    case.wait_for_ready(&files, "Succeeded", "1.1.0@").await;
    case.change(
        &name,
        json!({"chart": null, "chartRef": {"kind": "OCIRepository", "name": case.name}}),
    )
    .await;
    case.wait_for_ready(&name, "UpgradeSucceeded", "app@1.1.0+").await;
    // The same version, pushed again.
    push("1.1.0", "three");
    case.reconcile(&files).await;
    until(&case.site, &case.at_site(kinds::CONFIG_MAP, "b"), |found| {
        found.unwrap().text("/data/key") == Some("three")
    })
    .await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn git_is_fetched_over_ssh_from_a_known_host_alone() {
    let case = Case::new("ssh").await;
    let port = free_port();
    let folder = folder(&case, &[]);
    let commit =
        case.origin.commit("git/ssh", "main", &tree(&[("a.yaml", config_map("a", "1"))])).unwrap();
    let keygen = |name: &str, options: &str, passphrase: &str| {
        succeeded(
            command(&folder, &format!("ssh-keygen -q -f {name} -t {options} -N"))
                .arg(passphrase)
                .output()
                .unwrap(),
        );
        [name.into(), format!("{name}.pub")].map(|file: String| read(folder.join(file)))
    };
    let [_, host_ecdsa, other] = [("host", "ed25519"), ("host-ecdsa", "ecdsa"), ("other", "ecdsa")]
        .map(|(name, kind)| keygen(name, kind, ""));
    let identities = [
        ("a", "ed25519", "horse"),
        ("b", "rsa -b 2048 -m PEM", ""),
        ("c", "ecdsa -b 384 -m PKCS8", ""),
    ]
    .map(|(name, kind, passphrase)| (keygen(name, kind, passphrase), passphrase));
    std::fs::write(
        folder.join("authorized"),
        identities.iter().map(|([_, public], _)| public.as_str()).collect::<String>(),
    )
    .unwrap();
    let at = folder.display();
    let git = farside_artifacts::find_on_path("git").unwrap();
    let settings = format!(
        "ListenAddress 127.0.0.1:{port}\nHostKey {at}/host\nHostKey {at}/host-ecdsa\nAuthorizedKeysFile {at}/authorized\nStrictModes no\nPidFile none\nPerSourcePenalties no\nSetEnv HOME={at} PATH={}\n",
        git.parent().unwrap().display()
    );
    std::fs::write(folder.join("sshd_config"), settings).unwrap();
    // It sees a passwd file of its own, and itself as the one user in that.
    std::fs::write(folder.join("passwd"), format!("git:x:1000:1000::{at}:/bin/sh\n")).unwrap();
    let script = r#"mount --bind passwd /etc/passwd && exec unshare --user --map-user=1000 --map-group=1000 "$0" -D -e -f "$PWD/sshd_config""#;
    let mut sshd = Command::new("unshare");
    sshd.args(["--user", "--map-root-user", "--mount", "sh", "-c", script])
        .arg(program("sshd"))
        .current_dir(&folder);
    let _server = serve(sshd, &folder, port).await;

    let url = |repository: &str| {
        format!(
            "ssh://git@127.0.0.1:{port}{}/origin/git/{repository}",
            case.layout.root().display()
        )
    };
    let known = |key: &str| format!("[127.0.0.1]:{port} {key}");
    let spec = json!({"url": url("ssh"), "ref": {"branch": "main"}, "interval": "1h", "secretRef": {"name": "ssh"}});
    let source = case.apply(object(&kinds::GIT_REPOSITORY, case.name, json!({"spec": spec}))).await;
    for ([identity, _], passphrase) in &identities {
        for (identity, hosts, reason, words) in [
            (identity, known(&other[1]), "AuthenticationFailed", "its host key is not the one"),
            (
                &other[0],
                known(&host_ecdsa[1]),
                "AuthenticationFailed",
                "does not accept the identity",
            ),
            (identity, known(&host_ecdsa[1]), "Succeeded", &commit),
        ] {
            let password = if *identity == other[0] { "" } else { passphrase };
            case.apply(secret(
                "ssh",
                json!({"identity": identity, "known_hosts": hosts, "password": password}),
            ))
            .await;
            case.wait_for_ready(&source, reason, words).await;
        }
    }
    case.wait_for_ready(
        &case.apply(kustomization(case.name, json!({}))).await,
        "ReconciliationSucceeded",
        &commit,
    )
    .await;
    assert!(case.site_has(kinds::CONFIG_MAP, "a").await);
    case.change(&source, json!({"url": url("absent")})).await;
    case.wait_for_ready(&source, "GitOperationFailed", "does not appear to be a git repository")
        .await;
}

/// The origin stands in for GitHub's API, which gives the token that the repository then demands.
#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn a_github_app_trades_its_key_for_a_token() {
    let case = Case::new("github-app").await;
    let folder = folder(&case, &[]);
    let commit = case.commit(&[("a.yaml", config_map("a", "1"))]).await;
    succeeded(
        command(&folder, "ssh-keygen -q -f key -t rsa -b 2048 -m PEM -N").arg("").output().unwrap(),
    );
    tree(&[("app/installations/7/access_tokens", r#"{"token": "lent"}"#.into())])
        .write_to(&case.layout.root().join("origin/charts/github-app"))
        .unwrap();
    case.origin
        .protect(
            "git/github-app",
            &format!("Basic {}", BASE64_STANDARD.encode("x-access-token:lent")),
        )
        .unwrap();
    let app = |key: String| json!({"githubAppID": "1", "githubAppInstallationID": "7", "githubAppPrivateKey": key, "githubAppBaseURL": case.origin.url("charts/github-app")});
    case.apply(secret(case.name, app("none".into()))).await;
    let source = case.object_ref(kinds::GIT_REPOSITORY);
    case.change(&source, json!({"provider": "github", "secretRef": {"name": case.name}})).await;
    case.wait_for_ready(&source, "AuthenticationFailed", "is not the RSA key").await;
    case.apply(secret(case.name, app(read(folder.join("key"))))).await;
    case.wait_for_ready(&source, "Succeeded", &commit).await;
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn what_sops_encrypts_arrives_as_it_was() {
    let case = Case::new("sops").await;
    let whole = "apiVersion: v1\nkind: Secret\nmetadata:\n  name: whole\nstringData:\n  # a note\n  password: right-horse\n  filled: ${site}\n";
    let plain = [
        ("whole.yaml", whole.into()),
        ("db.env", "# a note\nUSER=me\nPASSWORD=a=b\n".into()),
        ("db.ini", "[db]\npassword = horse\n".into()),
        ("values.yaml", "n: 1\nlist: [1.5, true, {a: text}]\n".into()),
        ("key.bin", "line one\nline two\n".into()),
    ];
    let folder = folder(&case, &plain);
    let [our_key, stranger] = ["own", "stranger"]
        .map(|name| (run(&folder, &format!("age-keygen -o {name}")), read(folder.join(name))).1);
    let recipient = run(&folder, "age-keygen -y own");
    let mut files = Vec::from(plain.map(|(name, _)| {
        let only = if name == "whole.yaml" { " --encrypted-regex ^stringData$" } else { "" };
        (name, run(&folder, &format!("sops --encrypt --age {}{only} {name}", recipient.trim())))
    }));
    let embedded = json!({"data": {"inner.env": BASE64_STANDARD.encode(&files[1].1)}});
    files.push(("embedded.yaml", object(&kinds::SECRET, "embedded", embedded).to_string()));
    let generator = json!([{"name": "made", "envs": ["db.env"], "files": ["db.ini", "values.yaml", "key.bin"], "options": {"disableNameSuffixHash": true}}]);
    files.push((
        "kustomization.yaml",
        json!({"resources": ["whole.yaml", "embedded.yaml"], "secretGenerator": generator})
            .to_string(),
    ));
    files.push(("alone/whole.yaml", files[0].1.clone()));
    files.push(("moved/whole.yaml", files[0].1.replace("password:", "other:")));
    case.commit(&files).await;

    let name = case
        .apply(kustomization(
            case.name,
            json!({"path": "alone", "postBuild": {"substitute": {"site": "edge"}}}),
        ))
        .await;
    case.wait_for_ready(&name, "BuildFailed", "it is encrypted with SOPS; set spec.decryption")
        .await;
    case.apply(secret("sops", json!({"age.agekey": stranger}))).await;
    case.change(
        &name,
        json!({"path": "moved", "decryption": {"provider": "sops", "secretRef": {"name": "sops"}}}),
    )
    .await;
    case.wait_for_ready(&name, "BuildFailed", "no age identity").await;
    case.apply(secret("sops", json!({"age.agekey": stranger + &our_key}))).await;
    case.wait_for_ready(
        &name,
        "BuildFailed",
        "the value at stringData:other: was altered or moved",
    )
    .await;
    case.change(&name, json!({"path": "."})).await;
    case.wait_for_ready(&name, "ReconciliationSucceeded", "").await;
    let text = async |secret, key| {
        String::from_utf8(data_value(&case.fetch(kinds::SECRET, secret).await, key).unwrap())
            .unwrap()
    };
    for (secret, key, expected) in [
        ("whole", "password", "right-horse"),
        ("whole", "filled", "edge"),
        ("made", "PASSWORD", "a=b"),
        ("made", "db.ini", "[db]\npassword = horse"),
        ("made", "key.bin", "line one\nline two"),
        ("embedded", "inner.env", "USER=me\nPASSWORD=a=b"),
    ] {
        assert_eq!(text(secret, key).await.trim_end(), expected);
    }
    let values =
        farside_manifest::parse_document(text("made", "values.yaml").await.as_bytes()).unwrap();
    assert_eq!(values["list"], json!([1.5, true, {"a": "text"}]));
}
