//! One Kafka broker on loopback, from Kafka's own jars.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::free_port;

const START_TIMEOUT: Duration = Duration::from_secs(180);

/// It stops when dropped.
pub struct KafkaBroker {
    /// Of the listener with no TLS and no login.
    pub address: String,
    jars: PathBuf,
    folder: TempDir,
    process: Option<Child>,
}

impl KafkaBroker {
    /// Each of `listeners` is a security protocol, such as `SASL_SSL`, and its port. `properties`
    /// are added to the broker's, and `format` to the arguments that format its storage.
    pub async fn start(
        jars: &Path,
        listeners: &[(&str, u16)],
        properties: &str,
        format: &[&str],
    ) -> Result<Self> {
        let port = free_port()?;
        let controller = free_port()?;
        let listeners = [("PLAINTEXT", port), ("CONTROLLER", controller)]
            .into_iter()
            .chain(listeners.iter().copied());
        let listeners =
            Vec::from_iter(listeners.map(|(name, port)| format!("{name}://127.0.0.1:{port}")))
                .join(",");
        let folder = tempfile::tempdir()?;
        let properties = format!(
            "process.roles=broker,controller\nnode.id=1\nlog.dirs=data\nlisteners={listeners}\n\
             controller.listener.names=CONTROLLER\ncontroller.quorum.voters=1@127.0.0.1:{controller}\n\
             listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL\n\
             offsets.topic.replication.factor=1\noffsets.topic.num.partitions=1\n\
             group.initial.rebalance.delay.ms=0\nlog.cleaner.dedupe.buffer.size=2097152\n{properties}"
        );
        std::fs::write(folder.path().join("server.properties"), properties)?;
        let mut broker =
            Self { address: format!("127.0.0.1:{port}"), jars: jars.into(), folder, process: None };
        let mut tool = broker.java("kafka.tools.StorageTool")?;
        tool.args(["format", "-c", "server.properties", "-t", "ZmFyc2lkZS1zYW5kYm94LQ"])
            .args(format);
        let status = tool.status().await.context("cannot run java; install Java 17 or later")?;
        ensure!(status.success(), "cannot format Kafka's storage:\n{}", broker.log());
        broker.resume().await?;
        Ok(broker)
    }

    fn java(&self, class: &str) -> Result<Command> {
        let log = std::fs::File::create(self.folder.path().join("log"))?;
        let mut command = Command::new("java");
        command.args([
            "-Xmx512m",
            "-XX:+UseSerialGC",
            "-XX:TieredStopAtLevel=1",
            "-XX:-UsePerfData",
            "-cp",
        ]);
        command.arg(self.jars.join("*")).arg(class).current_dir(&self.folder).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        Ok(command)
    }

    fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub async fn kill(&mut self) -> Result<()> {
        Ok(self.process.take().context("it is not running")?.kill().await?)
    }

    /// Starts it again, with what it had stored.
    pub async fn resume(&mut self) -> Result<()> {
        let mut process = self.java("kafka.Kafka")?.arg("server.properties").spawn()?;
        let started = farside_node::until(|| async {
            self.log().contains("Kafka Server started").then_some(())
        });
        let has_started = tokio::select! {
            outcome = tokio::time::timeout(START_TIMEOUT, started) => outcome.is_ok(),
            _ = process.wait() => false,
        };
        ensure!(has_started, "Kafka did not start:\n{}", self.log());
        self.process = Some(process);
        Ok(())
    }

    /// What a topic's first partition takes on disk.
    pub fn stored_bytes(&self, topic: &str) -> u64 {
        let files = self
            .folder
            .path()
            .join(format!("data/{topic}-0"))
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let segments = files.filter(|file| file.path().extension().is_some_and(|end| end == "log"));
        segments.filter_map(|file| Some(file.metadata().ok()?.len())).sum()
    }
}
