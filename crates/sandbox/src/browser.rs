//! Headless Chromium, driven by WebDriver, for the console's tests and its benchmark.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use farside_artifacts::{child_command, find_on_path};
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::{Value, json};

/// It ends when dropped.
pub struct Browser {
    client: reqwest::Client,
    session: String,
    driver: tokio::process::Child,
    _profile: tempfile::TempDir,
}

impl Drop for Browser {
    fn drop(&mut self) {
        if let Some(group) = self.driver.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

impl Browser {
    pub async fn start() -> Result<Self> {
        let find = |name| {
            find_on_path(name)
                .with_context(|| format!("{name} is not on PATH; install Chromium and its driver"))
        };
        let profile = tempfile::tempdir()?;
        let port = crate::free_port()?;
        let mut command = tokio::process::Command::from(child_command(find("chromedriver")?));
        command.args([format!("--port={port}"), "--silent".into()]);
        command.env("HOME", profile.path()).env("TMPDIR", profile.path());
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        let driver = command.process_group(0).kill_on_drop(true).spawn()?;
        let flags = "headless no-sandbox disable-gpu disable-quic no-first-run no-proxy-server disable-background-networking disable-component-update disable-sync disable-dev-shm-usage window-size=1280,860";
        let mut flags: Vec<_> = flags.split(' ').map(String::from).collect();
        // It can reach nothing but loopback.
        flags.push("host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1".into());
        let options = json!({"goog:chromeOptions": {"binary": find("chromium")?, "args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
        let session = format!("http://127.0.0.1:{port}/session");
        let mut browser = Self { client, session, driver, _profile: profile };
        let listens = crate::relay::wait_for_port(port);
        tokio::time::timeout(std::time::Duration::from_secs(60), listens)
            .await
            .context("chromedriver did not start")?;
        let opened = browser.send("", json!({"capabilities": {"alwaysMatch": options}})).await?;
        browser.session +=
            &format!("/{}", opened["sessionId"].as_str().context("chromedriver gave no session")?);
        Ok(browser)
    }

    /// One of WebDriver's commands, by its path below the session's.
    pub async fn send(&self, path: &str, body: Value) -> Result<Value> {
        let url = format!("{}{path}", self.session);
        let request = match body {
            Value::Null => self.client.get(url),
            body => self.client.post(url).body(body.to_string()),
        };
        let response = request.send().await?;
        let status = response.status();
        let mut body = response.text().await?.parse::<Value>()?;
        ensure!(status.is_success(), "{path}: {}", body["value"]["message"]);
        Ok(body["value"].take())
    }

    pub async fn open(&self, url: &str) -> Result<()> {
        self.send("/url", json!({"url": url})).await.map(drop)
    }

    pub async fn evaluate(&self, expression: &str) -> Result<Value> {
        self.send("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    /// As a PNG.
    pub async fn screenshot(&self) -> Result<Vec<u8>> {
        let encoded = self.send("/screenshot", Value::Null).await?;
        Ok(BASE64_STANDARD.decode(encoded.as_str().unwrap_or_default())?)
    }
}
