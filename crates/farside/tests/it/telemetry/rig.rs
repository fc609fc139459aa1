//! A collector as a process, and routers for it on loopback.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use farside_collector::router::Router;
use farside_testkit::PanicGuard;
use rustix::process::Pid;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::bare::pid_of;
use crate::harness::{FARSIDE, eventually, free_port};
use crate::manifests::merged;

pub fn client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap()
}

/// Nothing, while no one listens.
pub async fn page(port: u16, path: &str) -> String {
    match client().get(format!("http://127.0.0.1:{port}{path}")).send().await {
        Ok(answer) => answer.text().await.unwrap(),
        Err(_) => String::new(),
    }
}

pub async fn page_with(port: u16, path: &str, words: &str) -> String {
    let mut text = String::new();
    eventually(&format!("{words:?} in {path}"), async || {
        text = page(port, path).await;
        text.contains(words)
    })
    .await;
    text
}

/// It stops when dropped.
pub struct Device {
    pub router: Arc<Router>,
    pub port: u16,
    _task: JoinSet<anyhow::Result<()>>,
}

impl Device {
    /// With the port 0, on any.
    pub async fn start(router: Router, port: u16) -> Self {
        let listener = tokio::net::TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let router = Arc::new(router);
        let mut task = JoinSet::new();
        task.spawn(router.clone().serve(listener));
        Self { router, port, _task: task }
    }

    pub async fn plain() -> Self {
        Self::start(Router::new(1, Vec::new()), 0).await
    }

    pub fn connections(&self) -> u64 {
        self.router.connections.load(std::sync::atomic::Ordering::Relaxed)
    }

    pub fn streams(&self) -> u64 {
        self.router.streams.load(std::sync::atomic::Ordering::Relaxed)
    }
}

/// A target's entry.
pub fn target(port: u16, more: Value) -> Value {
    merged(
        json!({"address": format!("127.0.0.1:{port}"), "insecure": true, "retry-timer": "100ms"}),
        more,
    )
}

/// A subscription's entry, to a leaf below each interface's state.
pub fn sampled(leaf: &str, more: Value) -> Value {
    let paths = [format!("/interfaces/interface[name=ethernet-1/1]/state/{leaf}")];
    merged(
        json!({"paths": paths, "mode": "STREAM", "stream-mode": "SAMPLE", "sample-interval": 100_000_000, "encoding": "PROTO"}),
        more,
    )
}

pub struct Collector {
    pub port: u16,
    _panics: PanicGuard,
    folder: tempfile::TempDir,
    process: tokio::process::Child,
}

impl Collector {
    pub async fn start() -> Self {
        Self::with_file(json!({})).await
    }

    /// `more` is added to its configuration file.
    pub async fn with_file(more: Value) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let file = json!({"log": true, "api-server": {"address": format!("127.0.0.1:{port}"), "enable-metrics": true, "tls": null}});
        std::fs::write(folder.path().join("config.yaml"), merged(file, more).to_string()).unwrap();
        let mut command = tokio::process::Command::new(FARSIDE);
        command.env_clear().current_dir(&folder).args(["collect", "--config", "config.yaml"]);
        let log = std::fs::File::create(folder.path().join("collector.log")).unwrap();
        let process = command.stderr(log).kill_on_drop(true).spawn().unwrap();
        page_with(port, "/api/v1/healthz", "healthy").await;
        Self { port, _panics: PanicGuard::new(Some(folder.path())), folder, process }
    }

    pub fn process(&self) -> Pid {
        pid_of(&self.process)
    }

    /// Where it runs.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    pub async fn post(&self, body: Vec<u8>, encoding: &str) -> (u16, String) {
        let request = client().post(format!("http://127.0.0.1:{}/api/v1/config/apply", self.port));
        let answer = request.header("content-encoding", encoding).body(body).send().await.unwrap();
        (answer.status().as_u16(), answer.text().await.unwrap())
    }

    /// None of it may be refused.
    pub async fn apply(&self, config: &Value) {
        assert_eq!(self.post(config.to_string().into(), "identity").await, (200, String::new()));
    }

    /// Waits for a target to be in a state, with these words in its reason.
    pub async fn reaches(&self, name: &str, state: &str, words: &str) -> Value {
        let mut found = Value::Null;
        eventually(&format!("{name} is {state}, with {words:?}"), async || {
            let all: Vec<Value> =
                serde_json::from_str(&page(self.port, "/api/v1/targets").await).unwrap();
            found = all.iter().find(|target| target["name"] == name).unwrap()["state"].clone();
            found["state"] == state
                && found["failed-reason"].as_str().unwrap_or_default().contains(words)
        })
        .await;
        found
    }

    /// Reads the events of `targets`, `outputs` or `inputs` until they hold `words`.
    pub async fn announces(&self, section: &str, words: &str) -> Events {
        let url = format!("http://127.0.0.1:{}/api/v1/sse/{section}?store=state", self.port);
        let mut events = Events(client().get(url).send().await.unwrap(), String::new());
        events.until(words).await;
        events
    }

    /// Waits for the events in a file, one on each line, to satisfy `enough`.
    pub async fn events(&self, file: &str, enough: impl Fn(&[Value]) -> bool) -> Vec<Value> {
        let mut all = Vec::new();
        eventually(&format!("enough events in {file}"), async || {
            let text = std::fs::read_to_string(self.file(file)).unwrap_or_default();
            all = text.lines().filter_map(|line| line.parse().ok()).collect();
            enough(&all)
        })
        .await;
        all
    }
}

/// An output's entry, for [`Collector::events`].
pub fn event_file(name: &str) -> Value {
    json!({"type": "file", "filename": name, "format": "event", "split-events": true})
}

pub struct Events(reqwest::Response, pub String);

impl Events {
    pub async fn until(&mut self, words: &str) {
        let read = async {
            while !self.1.contains(words) {
                self.1 += &String::from_utf8_lossy(&self.0.chunk().await.unwrap().unwrap());
            }
        };
        let outcome = tokio::time::timeout(crate::harness::TIMEOUT, read).await;
        assert!(outcome.is_ok(), "{words:?} is not in {}", self.1);
    }
}
