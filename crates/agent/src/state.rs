//! The node's state folder. Each JSON file in it carries its format's version, and is replaced
//! whole, synced and renamed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::site::Progress;
use farside_artifacts::Blobs;
use farside_link::NodeKey;
use farside_link::protocol::NodeConfig;
use farside_link::token::EnrolmentConfig;
use farside_node::etcd::Membership;
use farside_node::{Service, write_private};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::planner::{AttemptId, UpgradeState};

const FORMAT: u64 = 1;

pub(crate) trait StateFile: Serialize + DeserializeOwned {
    const FILE: &str;
}

/// A node config whose Release is signed by the pinned key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StoredConfig {
    pub hash: String,
    #[serde(rename = "orders")]
    pub node_config: NodeConfig,
}

/// What `farside node` keeps running, by name.
pub(crate) type Services = BTreeMap<String, Service>;

/// What the last change replaced, for a rollback. It may hold logins, so it has a file of its own.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct PreviousLaunches(pub BTreeMap<String, farside_node::LaunchSpec>);

/// What Releases have put on the node, beside its programs.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct InstalledFiles {
    pub bootstrap: Vec<farside_api::release::File>,
    pub images: Vec<farside_api::release::File>,
    /// The files of the last two Releases that it finished.
    pub files: [Vec<farside_api::Digest>; 2],
}

/// The results of trying a new agent.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct AgentTrial {
    #[serde(rename = "goal")]
    pub attempt: AttemptId,
    pub crash: Option<String>,
    /// How many trials ended with no tunnel.
    pub silences: u8,
}

/// How often a program has started as the supervisor, since it was last stable.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SupervisorStarts {
    pub program: PathBuf,
    pub count: u8,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum AgentLink {
    /// The agent that `farside node` starts.
    Current,
    /// The last one that opened a tunnel. While the two differ, the current one is on trial.
    LastGood,
}

macro_rules! stored {
    ($($type:ty: $file:literal),*) => {
        $(impl StateFile for $type {
            const FILE: &str = $file;
        })*
        const FILES: &[&str] = &[$($file),*];

        /// Each file's data, as read into its type.
        #[cfg(test)]
        fn read_all(state: &StateDir) -> Result<Vec<Value>> {
            Ok(vec![$(json!(state.read::<$type>()?)),*])
        }
    };
}
stored!(
    EnrolmentConfig: "enrolment.json", StoredConfig: "orders.json", Progress: "progress.json",
    Services: "services.json", Membership: "etcd.json", UpgradeState: "ledger.json",
    InstalledFiles: "installed.json", AgentTrial: "trial.json", SupervisorStarts: "supervisor.json",
    PreviousLaunches: "replaced.json"
);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    version: u64,
    data: Value,
}

fn check_version(&Envelope { version, .. }: &Envelope) -> Result<()> {
    ensure!(
        version <= FORMAT,
        "its format is {version}, so a later Farside wrote it; run that one"
    );
    Ok(())
}

#[derive(Debug, Clone)]
pub(crate) struct StateDir(PathBuf);

impl StateDir {
    pub fn new(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn read<T: StateFile>(&self) -> Result<Option<T>> {
        let file = self.0.join(T::FILE);
        let read = || match std::fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => {
                let stored: Envelope = serde_json::from_slice(&bytes?)?;
                check_version(&stored)?;
                ensure!(stored.version == FORMAT, "it has no version; restore it");
                Ok(Some(T::deserialize(&stored.data)?))
            }
        };
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    pub fn read_or_default<T: StateFile + Default>(&self) -> Result<T> {
        Ok(self.read()?.unwrap_or_default())
    }

    pub fn write<T: StateFile>(&self, data: &T) -> Result<()> {
        let text = format!("{:#}\n", json!({"version": FORMAT, "data": data}));
        write_private(self.0.join(T::FILE), text).map(drop)
    }

    /// Some files are written without being read first, so all are checked before any is written.
    fn check_versions(&self) -> Result<()> {
        farside_artifacts::check_store_format(&self.0.join("blobs"))?;
        for file in FILES.iter().map(|name| self.0.join(name)) {
            let stored =
                std::fs::read(&file).ok().and_then(|text| serde_json::from_slice(&text).ok());
            check_version(&stored.unwrap_or_default())
                .with_context(|| format!("cannot use {}", file.display()))?;
        }
        Ok(())
    }

    /// Held for as long as `role` runs on this folder.
    pub fn lock(&self, role: &str) -> Result<File> {
        self.check_versions()?;
        let open = || {
            std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            File::create(self.0.join(format!("{role}.lock")))
        };
        let lock = open().with_context(|| {
            format!("cannot write to {}; run as root, or give --state-dir", self.0.display())
        })?;
        lock.try_lock()
            .map_err(|_| anyhow!("another `farside {role}` is using {}", self.0.display()))?;
        Ok(lock)
    }

    /// The node's identity, made on first use.
    pub fn key(&self) -> Result<NodeKey> {
        let file = self.0.join("node.key");
        if !file.exists() {
            write_private(file.clone(), NodeKey::generate()?.to_pem())?;
        }
        NodeKey::from_pem(&std::fs::read_to_string(&file)?)
            .with_context(|| format!("cannot use {}; restore it", file.display()))
    }

    /// The hub's certificate for that key.
    pub fn certificate(&self) -> PathBuf {
        self.0.join("node.crt")
    }

    /// Where `farside site enrol` leaves a token.
    pub fn token(&self) -> PathBuf {
        self.0.join("token")
    }

    pub fn agent(&self) -> PathBuf {
        self.link_path(AgentLink::Current)
    }

    fn link_path(&self, link: AgentLink) -> PathBuf {
        self.0.join(match link {
            AgentLink::Current => "bin/farside",
            AgentLink::LastGood => "bin/proven",
        })
    }

    pub fn link(&self, link: AgentLink) -> Option<PathBuf> {
        self.link_path(link).read_link().ok()
    }

    pub fn parts(&self) -> PathBuf {
        self.0.join("parts")
    }

    pub fn backups(&self) -> PathBuf {
        self.0.join("backups")
    }

    pub fn set_link(&self, link: AgentLink, program: &Path) -> Result<()> {
        let folder = self.0.join("bin");
        let next = self.0.join("bin/next");
        std::fs::create_dir_all(&folder)?;
        let _ = std::fs::remove_file(&next);
        std::os::unix::fs::symlink(program, &next)?;
        std::fs::rename(next, self.link_path(link))?;
        Ok(File::open(folder)?.sync_all()?)
    }

    pub fn blobs(&self) -> Blobs {
        Blobs::at(&self.0.join("blobs"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_format_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::new(folder.path());
        assert_eq!(state.read::<Services>().unwrap(), None);
        state.write(&Services::new()).unwrap();
        assert_eq!(state.read().unwrap(), Some(Services::new()));
        std::fs::write(folder.path().join(Services::FILE), r#"{"version": 2, "data": {}}"#)
            .unwrap();
        let error = state.read::<Services>().unwrap_err();
        assert!(format!("{error:#}").contains("services.json: its format is 2"));
        assert!(format!("{:#}", state.lock("node").unwrap_err()).contains("a later Farside"));
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn every_file_of_format_1_is_read_without_loss() {
        let sample = include_bytes!("../../../formats/1/node.tar.gz");
        let folder = tempfile::tempdir().unwrap();
        farside_manifest::Tree::unpack(sample).unwrap().write_to(folder.path()).unwrap();
        let state = StateDir::new(folder.path());
        state.lock("agent").unwrap();
        for (file, read) in FILES.iter().zip(read_all(&state).unwrap()) {
            // It is written before it is ever read.
            if *file == PreviousLaunches::FILE {
                continue;
            }
            let text = std::fs::read_to_string(state.folder().join(file)).unwrap();
            let stored = text.parse::<Value>().unwrap();
            let read = farside_manifest::leaves(&read);
            for (path, leaf) in farside_manifest::leaves(&stored["data"]) {
                let value = read.get(&path).map_or(&Value::Null, |leaf| leaf.value);
                assert_eq!(value, leaf.value, "{file}: {path}");
            }
        }
        let enrolment: EnrolmentConfig = state.read().unwrap().unwrap();
        let config: StoredConfig = state.read().unwrap().unwrap();
        enrolment.verify_release(&config.node_config.release).unwrap();
        let key = state.key().unwrap().id();
        assert!(config.node_config.nodes.iter().any(|member| member.key_id == key));
    }
}
