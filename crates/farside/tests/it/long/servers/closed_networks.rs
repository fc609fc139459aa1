//! Images from a registry that needs a password: by a site's mirror, by the hub, and by a file.

use std::path::Path;
use std::process::Command;

use farside_api::{ObjectRef, kinds};
use farside_artifacts::{Program, busybox_image};
use farside_manifest::Tree;
use farside_node::{Authority, Identity};
use serde_json::{Value, json};

use super::{command, folder, program, read, secret, serve};
use crate::apps::assert_contains;
use crate::fleet::site;
use crate::harness::{Case, eventually, failed, free_port, pinned, succeeded, until};
use crate::long::upgrades::{closed_window, dedicated_sandbox};
use crate::manifests::*;

/// `user`, with the bcrypt hash of `right-horse`.
const PASSWORDS: &str = "user:$2b$04$abcdefghijklmnopqrstuua7n0ERCzyivLCt2Am9V7vuAO88cKJ2C\n";

/// Pushes an image that differs from every other, and gives its OCI archive.
async fn push(port: u16, tag: &str) -> Vec<u8> {
    let busybox = [std::fs::read(pinned(Program::Busybox).await).unwrap(), tag.into()].concat();
    let archive = busybox_image(&format!("vendor.test/upf:{tag}"), &busybox).unwrap();
    let mut files = Tree::default();
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for mut entry in tar::Archive::new(&archive[..]).entries().unwrap().flatten() {
        let mut content = Vec::new();
        std::io::copy(&mut entry, &mut content).unwrap();
        files.insert(entry.path().unwrap().to_str().unwrap(), content).unwrap();
    }
    let index: Value = serde_json::from_slice(files.get("index.json").unwrap()).unwrap();
    let base = format!("http://127.0.0.1:{port}/v2/upf");
    for (path, content) in files.under("blobs") {
        let started = client.post(format!("{base}/blobs/uploads/")).send().await.unwrap();
        let url = format!(
            "{}&digest=sha256:{}",
            started.headers()["location"].to_str().unwrap(),
            &path[13..]
        );
        client.put(url).body(content.to_vec()).send().await.unwrap().error_for_status().unwrap();
    }
    let manifest = files.get(&format!(
        "blobs/{}",
        index["manifests"][0]["digest"].as_str().unwrap().replace(':', "/")
    ));
    let request = client
        .put(format!("{base}/manifests/{tag}"))
        .header("content-type", "application/vnd.oci.image.manifest.v1+json");
    request.body(manifest.unwrap().to_vec()).send().await.unwrap().error_for_status().unwrap();
    archive
}

fn settings(folder: &Path, port: u16, rest: Value) -> String {
    let base = json!({"version": 0.1, "storage": {"filesystem": {"rootdirectory": folder.join("store")}}, "http": {"addr": format!("127.0.0.1:{port}")}});
    std::fs::write(folder.join(format!("{port}.yml")), merged(base, rest).to_string()).unwrap();
    format!("{port}.yml")
}

impl Case {
    /// Waits until a pod of this image runs at the site, or cannot for these words.
    async fn pulls(&self, tag: &str, refusal: Option<&str>) {
        let pod = json!({"metadata": {"namespace": self.name}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [{"name": "main", "image": format!("vendor.test/upf:{tag}")}]}});
        let pod = object(&kinds::POD, &format!("pod-{}", farside_link::random_hex(4)), pod);
        let name = self.site.apply("test", &pod).await.unwrap().object_ref();
        until(&self.site, &name, |found| {
            let state = found.and_then(|pod| pod.at("/status/containerStatuses/0/state"));
            state.is_some_and(|state| state.to_string().contains(refusal.unwrap_or("running")))
        })
        .await;
        self.site.delete(&name).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn images_reach_a_closed_site_by_a_mirror_the_hub_and_a_file() {
    let (case, _sandbox) = dedicated_sandbox("closed", [1, 1], &[]).await;
    let folder = folder(&case, &[("passwords", PASSWORDS.into())]);
    let server = Authority::open(&folder, "ca")
        .unwrap()
        .issue("server", Identity::user("server"), vec!["127.0.0.1".into()])
        .unwrap();
    let closed = json!({"http": {"tls": {"certificate": server.certificate, "key": server.key}}, "auth": {"htpasswd": {"realm": "test", "path": folder.join("passwords")}}});
    let open = free_port();
    let port = free_port();
    let _open = serve(
        command(&folder, &format!("docker-registry serve {}", settings(&folder, open, json!({})))),
        &folder,
        open,
    )
    .await;
    let file = settings(&folder, port, closed);
    let at_hub =
        serve(command(&folder, &format!("docker-registry serve {file}")), &folder, port).await;
    for tag in ["1", "2", "3"] {
        push(open, tag).await;
    }
    let login = |password: &str| {
        secret(
            "login",
            json!({"username": "user", "password": password, "ca.crt": read(folder.join("pki/ca.crt"))}),
        )
    };

    // The same registry again, on the loopback of the site's one node.
    let mut inside = Command::new("nsenter");
    inside.arg(format!(
        "--net=/proc/{}/ns/net",
        case.process("node-1", "kubelet").unwrap().as_raw_pid()
    ));
    inside.arg(program("docker-registry")).args(["serve", &file]).current_dir(&folder);
    let mirror = serve(inside, &folder, port).await;
    let registries = json!([{"host": "vendor.test", "mirrors": [format!("https://127.0.0.1:{port}")], "secretRef": {"name": "login"}}]);
    case.change(&site("site-1"), json!({"registries": registries})).await;
    case.wait_for_ready(
        &site("site-1"),
        "Ready",
        "spec.registries: Secret/default/login is missing",
    )
    .await;
    for (password, refusal) in [("wrong-horse", Some("401")), ("right-horse", None)] {
        let before = case.process("node-1", "containerd");
        case.apply(login(password)).await;
        eventually("containerd has the login", async || {
            case.process("node-1", "containerd").is_some_and(|now| Some(now) != before)
        })
        .await;
        case.pulls("1", refusal).await;
    }
    drop(mirror);
    case.change(&site("site-1"), json!({"registries": null, "pullFromHub": true})).await;

    // The hub pulls a chart and its image, and the site has the image before its window opens.
    let image = |tag: &str| json!({"name": format!("vendor.test/upf:{tag}"), "from": format!("127.0.0.1:{port}/upf:{tag}"), "secretRef": {"name": "login"}});
    let mut set = case
        .app_set(json!({"selector": {}, "template": {"values": {"image": "vendor.test/upf:2"}}}));
    succeeded(case.run("hub", &format!("helm push origin/charts/closed/app-1.0.0.tgz oci://127.0.0.1:{open}/charts --plain-http")));
    let chart = json!({"repository": format!("oci://127.0.0.1:{port}/charts"), "name": "app", "version": "1.0.0"});
    set["spec"]["template"]["source"] =
        json!({"chart": chart, "secretRef": {"name": "login"}, "images": [image("2")]});
    case.change(&site("site-1"), json!({"maintenanceWindow": closed_window()})).await;
    let name = case.apply(set.clone()).await;
    eventually("the image is pulled ahead", async || {
        let node = case
            .site
            .get(&ObjectRef::new(farside_api::kinds::NODE, "", "node-1"))
            .await
            .unwrap()
            .unwrap();
        node.body["status"]["images"].to_string().contains("vendor.test/upf:2")
    })
    .await;
    assert!(!case.site_has(kinds::DEPLOYMENT, "web").await);
    case.change(&site("site-1"), json!({"maintenanceWindow": null})).await;
    succeeded(case.watch());

    // Across an air gap: a package is exported, forgotten, ordered with no registry, and imported.
    let source = merged(set["spec"]["template"]["source"].take(), json!({"images": [image("3")]}));
    let package =
        serde_json::from_value::<farside_api::app::AppPackageSpec>(source.clone()).unwrap().name();
    let stored = case.apply(object(&kinds::APP_PACKAGE, &package, json!({"spec": source}))).await;
    case.wait_for_ready(&stored, "Uploaded", "").await;
    case.farside(&format!("app export apppackage/{package} --out gap.tar"));
    case.delete(&stored).await;
    drop(at_hub);
    case.pulls("3", Some("ImagePull")).await;
    case.change(
        &name,
        json!({"template": {"source": source, "values": {"image": "vendor.test/upf:3"}}}),
    )
    .await;
    case.wait_for_ready(&name, "Progressing", "cannot fetch").await;
    let whole = std::fs::read(case.layout.root().join("gap.tar")).unwrap();
    case.write("cut.tar", &whole[..whole.len() / 2]);
    assert_contains(
        &failed(case.run("hub", "farside app import cut.tar")),
        &["cannot use cut.tar"],
    );
    case.farside("app import gap.tar");
    succeeded(case.watch());

    for (tag, version) in [("4", "4"), ("5", "5")] {
        case.write("image.tar", push(open, tag).await);
        let upload = format!(
            "farside app upload origin/charts/closed/app-1.0.0.tgz -v {version} --package-only --image vendor.test/upf:4=image.tar"
        );
        let outcome = case.run("hub", &upload);
        match tag {
            "4" => drop(succeeded(outcome)),
            _ => assert_contains(&failed(outcome), &["holds another image as vendor.test/upf:4"]),
        }
    }
    case.pulls("4", None).await;
    for log in
        ["hub/log/farside.log", "site-1/node-1/log/agent.log", "site-1/node-1/log/containerd.log"]
    {
        assert!(!read(case.layout.root().join(log)).contains("right-horse"), "{log}");
    }
}
