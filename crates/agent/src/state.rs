//! The node's state folder. Each JSON file in it carries its format's version, and is replaced
//! whole, synced and renamed.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use farside_api::site::Progress;
use farside_artifacts::Blobs;
use farside_link::NodeKey;
use farside_link::protocol::Orders;
use farside_link::token::Ticket;
use farside_node::etcd::Membership;
use farside_node::{Service, write_private};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::planner::{GoalId, Ledger};

const FORMAT: u64 = 1;

pub(crate) trait Stored: Serialize + DeserializeOwned {
    const FILE: &str;
}

/// Orders whose Release is signed by the pinned key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ordered {
    pub hash: String,
    pub orders: Orders,
}

/// What `farside node` keeps running, by name.
pub(crate) type Services = BTreeMap<String, Service>;

/// What the last change replaced, to go back to. It may hold logins, so it is not in the ledger.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Replaced(pub BTreeMap<String, farside_node::Launch>);

/// What Releases have put on the node, beside its programs.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Installed {
    pub bootstrap: Vec<farside_api::release::File>,
    pub images: Vec<farside_api::release::File>,
    /// The files of the last two Releases that it finished.
    pub files: [Vec<farside_api::Digest>; 2],
}

/// How a new agent has fared.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Trial {
    pub goal: GoalId,
    pub crash: Option<String>,
    /// How many trials ended with no tunnel.
    pub silences: u8,
}

/// How often a program has become the supervisor, since it last lasted.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Starts {
    pub program: PathBuf,
    pub count: u8,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Link {
    /// The agent that `farside node` starts.
    Agent,
    /// The last one that opened a tunnel. While the two differ, the first is on trial.
    Proven,
}

macro_rules! stored {
    ($($type:ty: $file:literal),*) => {
        $(impl Stored for $type {
            const FILE: &str = $file;
        })*
        const FILES: &[&str] = &[$($file),*];

        /// Each file's data, as read into its type.
        #[cfg(test)]
        fn read_all(state: &State) -> Result<Vec<Value>> {
            Ok(vec![$(json!(state.read::<$type>()?)),*])
        }
    };
}
stored!(
    Ticket: "enrolment.json", Ordered: "orders.json", Progress: "progress.json",
    Services: "services.json", Membership: "etcd.json", Ledger: "ledger.json",
    Installed: "installed.json", Trial: "trial.json", Starts: "supervisor.json", Replaced: "replaced.json"
);

fn refuse_later(stored: &Value) -> Result<()> {
    let version = stored["version"].as_u64().unwrap_or_default();
    ensure!(
        version <= FORMAT,
        "its format is {version}, so a later Farside wrote it; run that one"
    );
    Ok(())
}

#[derive(Debug, Clone)]
pub(crate) struct State(PathBuf);

impl State {
    pub fn at(folder: &Path) -> Self {
        Self(folder.into())
    }

    pub fn folder(&self) -> &Path {
        &self.0
    }

    pub fn read<T: Stored>(&self) -> Result<Option<T>> {
        let file = self.0.join(T::FILE);
        let read = || match std::fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            bytes => {
                let stored: Value = serde_json::from_slice(&bytes?)?;
                refuse_later(&stored)?;
                ensure!(stored["version"] == FORMAT, "it has no version; restore it");
                Ok(Some(T::deserialize(&stored["data"])?))
            }
        };
        read().with_context(|| format!("cannot read {}", file.display()))
    }

    pub fn write<T: Stored>(&self, data: &T) -> Result<()> {
        write_private(
            self.0.join(T::FILE),
            format!("{:#}\n", json!({"version": FORMAT, "data": data})),
        )
        .map(drop)
    }

    /// Some files are written without being read first, so all are looked at before any is.
    fn refuse_later_files(&self) -> Result<()> {
        farside_artifacts::refuse_later_store(&self.0.join("blobs"))?;
        for file in FILES.iter().map(|name| self.0.join(name)) {
            let stored =
                std::fs::read(&file).ok().and_then(|text| serde_json::from_slice(&text).ok());
            refuse_later(&stored.unwrap_or_default())
                .with_context(|| format!("cannot use {}", file.display()))?;
        }
        Ok(())
    }

    /// Held for as long as `role` runs on this folder.
    pub fn lock(&self, role: &str) -> Result<File> {
        self.refuse_later_files()?;
        let open = || {
            std::os::unix::fs::DirBuilderExt::mode(
                std::fs::DirBuilder::new().recursive(true),
                0o700,
            )
            .create(&self.0)?;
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
        self.place_of(Link::Agent)
    }

    fn place_of(&self, link: Link) -> PathBuf {
        self.0.join(match link {
            Link::Agent => "bin/farside",
            Link::Proven => "bin/proven",
        })
    }

    pub fn link(&self, link: Link) -> Option<PathBuf> {
        self.place_of(link).read_link().ok()
    }

    pub fn parts(&self) -> PathBuf {
        self.0.join("parts")
    }

    pub fn backups(&self) -> PathBuf {
        self.0.join("backups")
    }

    pub fn set_link(&self, link: Link, program: &Path) -> Result<()> {
        let (folder, next) = (self.0.join("bin"), self.0.join("bin/next"));
        std::fs::create_dir_all(&folder)?;
        let _ = std::fs::remove_file(&next);
        std::os::unix::fs::symlink(program, &next)?;
        std::fs::rename(next, self.place_of(link))?;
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
        let state = State::at(folder.path());
        assert_eq!(state.read::<Services>().unwrap(), None);
        state.write(&Services::new()).unwrap();
        assert_eq!(state.read().unwrap(), Some(Services::new()));
        std::fs::write(folder.path().join(Services::FILE), r#"{"version": 2, "data": {}}"#)
            .unwrap();
        assert!(
            format!("{:#}", state.read::<Services>().unwrap_err())
                .contains("services.json: its format is 2")
        );
        assert!(format!("{:#}", state.lock("node").unwrap_err()).contains("a later Farside"));
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_folder_of_the_first_format_opens_whole() {
        let (sample, folder) =
            (include_bytes!("../../../formats/1/node.tar.gz"), tempfile::tempdir().unwrap());
        farside_manifest::Tree::unpack(sample).unwrap().write_to(folder.path()).unwrap();
        let state = State::at(folder.path());
        state.lock("agent").unwrap();
        for (file, read) in FILES.iter().zip(read_all(&state).unwrap()) {
            // It is written before it is ever read.
            if *file == Replaced::FILE {
                continue;
            }
            let text = std::fs::read_to_string(state.folder().join(file)).unwrap();
            let (stored, read) = (text.parse::<Value>().unwrap(), farside_manifest::leaves(&read));
            for (path, leaf) in farside_manifest::leaves(&stored["data"]) {
                assert_eq!(
                    read.get(&path).map_or(&Value::Null, |own| own.value),
                    leaf.value,
                    "{file}: {path}"
                );
            }
        }
        let (ticket, ordered): (Ticket, Ordered) =
            (state.read().unwrap().unwrap(), state.read().unwrap().unwrap());
        crate::uplink::verified(&ticket, &ordered.orders.release).unwrap();
        let key = state.key().unwrap().id();
        assert!(ordered.orders.nodes.iter().any(|member| member.key_id == key));
    }
}
