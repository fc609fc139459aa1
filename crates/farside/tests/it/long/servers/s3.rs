//! Two replicas whose store is a real S3 server.

use std::process::Command;

use farside_api::kinds;

use super::{command, serve};
use crate::apps::{armada, assert_contains};
use crate::bare::Bare;
use crate::harness::{eventually, failed, free_port, keep_on_loopback, logged, succeeded};
use crate::manifests::tree;

const USER: &str = "the-user";
const PASSWORD: &str = "the-password";

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn what_one_replica_was_given_outlives_it() {
    let bare = Bare::start("s3").await;
    let port = free_port();
    std::fs::create_dir_all(bare.folder.join("data/edge")).unwrap();
    let mut minio =
        command(&bare.folder, &format!("minio server --quiet --address 127.0.0.1:{port} data"));
    minio.envs([
        ("MINIO_ROOT_USER", USER),
        ("MINIO_ROOT_PASSWORD", PASSWORD),
        ("MINIO_UPDATE", "off"),
        ("MINIO_BROWSER", "off"),
    ]);
    let _server = serve(minio, &bare.folder, port).await;
    eventually("it is ready", async || {
        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let answer =
            client.get(format!("http://127.0.0.1:{port}/minio/health/cluster")).send().await;
        answer.is_ok_and(|response| response.status().is_success())
    })
    .await;

    let proxies = [(); 2].map(|()| format!("127.0.0.1:{}", free_port()));
    let hub = |at: usize, bucket: &str, password: Option<&str>| {
        let listeners =
            "--sites-listen 127.0.0.1:0 --webhook-listen 127.0.0.1:0 --peers-listen 127.0.0.1:0";
        let mut hub = bare.command(&format!(
            "hub --state-dir hub-{at} --store s3://{bucket}/fleet {listeners} --sites-address 127.0.0.1:1 --proxy-listen {} --proxy-address {}",
            proxies[at], proxies[0]
        ));
        keep_on_loopback(&mut hub);
        hub.env("AWS_ENDPOINT", format!("http://127.0.0.1:{port}")).env("AWS_ALLOW_HTTP", "true");
        hub.envs(password.into_iter().flat_map(|password| {
            [("AWS_ACCESS_KEY_ID", USER), ("AWS_SECRET_ACCESS_KEY", password)]
        }));
        hub
    };
    for (bucket, password, words) in [
        ("edge", None, "it needs credentials"),
        ("edge", Some("a-wrong-guess"), "403"),
        ("absent", Some(PASSWORD), "404"),
    ] {
        let output = failed(hub(0, bucket, password).output().unwrap());
        assert_contains(&output, &[&format!("cannot use the store s3://{bucket}/fleet"), words]);
        assert!(
            !output.contains("guess") && !output.contains(USER) && !output.contains(PASSWORD),
            "{output}"
        );
    }
    let start = async |at: usize, words: &str| {
        let mut hub: Command = hub(at, "edge", Some(PASSWORD));
        let log = bare.folder.join(format!("log/hub-{at}.log"));
        hub.stderr(std::fs::File::create(&log).unwrap());
        let hub = tokio::process::Command::from(hub).kill_on_drop(true).spawn().unwrap();
        logged(&log, words).await;
        hub
    };
    let mut first = start(0, "the engine is on").await;
    let _second = start(1, "following").await;
    let through = |at: usize, line: &str| {
        succeeded(bare.command(line).env("FARSIDE_PROXY_ADDRESS", &proxies[at]).output().unwrap())
    };

    // One is large enough to go up in parts. Each goes to another replica, and the first reads both.
    for (at, name, bytes) in [(0, "small", 16), (1, "large", 12 << 20)] {
        let mut files = tree(&armada(name, name, "1.0-1", "", &[("part", serde_json::json!({}))]));
        let mut noise = vec![0; bytes];
        aws_lc_rs::rand::fill(&mut noise).unwrap();
        files.insert("files/noise", noise).unwrap();
        std::fs::write(bare.folder.join(format!("{name}.tgz")), files.pack().unwrap()).unwrap();
        through(at, &format!("app upload {name}.tgz --package-only"));
    }
    let packages = bare.cluster.list(&kinds::APP_PACKAGE, "default", "").await.unwrap();
    let stored = || {
        bare.folder
            .join("data/edge/fleet/packages/default/v1/sha256")
            .read_dir()
            .map_or(0, Iterator::count)
    };
    assert_eq!((packages.len(), stored()), (2, 2));

    first.kill().await.unwrap();
    for at in [0, 1] {
        std::fs::remove_dir_all(bare.folder.join(format!("hub-{at}/packages"))).unwrap();
    }
    for package in &packages {
        through(1, &format!("app export apppackage/{0} --out {0}.tar", package.name()));
        let digest = package.text("/status/digest").unwrap().trim_start_matches("sha256:");
        let copy = std::fs::read(bare.folder.join("hub-1/packages/default/v1/sha256").join(digest));
        assert_eq!(farside_api::sha256_hex(&copy.unwrap()), digest);
    }
    bare.cluster.delete(&packages[0].object_ref()).await.unwrap();
    eventually("the second has taken over, and cleared the bucket of it", async || stored() == 1)
        .await;
}
