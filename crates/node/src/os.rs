//! Changing the operating system, which has two slots: one runs while the other is written.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use farside_api::release::OsDriver;
use farside_artifacts::RUNTIME_PREFIX;
use serde::{Deserialize, Serialize};

use crate::{output_of, write_private};

/// A program that an OS may bring, which must succeed for it to count as healthy.
const CHECK: &str = "/etc/farside/check-health";
const CHECK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// IMAGE_VERSION, or else VERSION_ID.
pub fn version() -> String {
    let facts = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let fact = |key| facts.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')));
    fact("IMAGE_VERSION=").or(fact("VERSION_ID=")).unwrap_or("unknown").into()
}

/// Made on first use, in a folder that a reboot empties.
pub fn boot_id() -> Result<String> {
    let file = Path::new(RUNTIME_PREFIX).join("boot-id");
    if !file.exists() {
        write_private(file.clone(), std::fs::read("/proc/sys/kernel/random/uuid")?)?;
    }
    Ok(std::fs::read_to_string(file)?)
}

pub async fn check() -> Result<()> {
    if Path::new(CHECK).exists() {
        let checked = tokio::time::timeout(CHECK_TIMEOUT, output_of(Command::new(CHECK))).await;
        checked.context("its OS's own check does not end")?.context("its OS's own check fails")?;
    }
    Ok(())
}

pub async fn reboot() -> Result<()> {
    rustix::fs::sync();
    output_of(Command::new("reboot")).await.map(drop)
}

/// Slots that are folders, `a` and `b`, for a boot loader that calls [`Slots::boot`].
pub struct Slots(PathBuf);

/// `boot.json`. With no slot, the machine boots the OS that it came with.
#[derive(Default, Serialize, Deserialize)]
struct Choice {
    version: u32,
    default: Option<String>,
    /// What was the default before the last one was confirmed.
    previous: Option<String>,
    /// Booted once, in place of the default.
    trial: Option<String>,
    booted: Option<String>,
}

impl Slots {
    pub fn at(state: &Path) -> Self {
        Self(state.join("os"))
    }

    fn choose<T>(&self, change: impl FnOnce(&mut Choice) -> T) -> Result<T> {
        let file = self.0.join("boot.json");
        let mut choice = match std::fs::read(&file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                Choice { version: 1, ..Choice::default() }
            }
            text => serde_json::from_slice(&text?)?,
        };
        ensure!(
            choice.version == 1,
            "{} has a format that this Farside does not know",
            file.display()
        );
        let result = change(&mut choice);
        write_private(file, serde_json::to_vec(&choice)?).map(|_| result)
    }

    fn other(choice: &Choice) -> String {
        if choice.default.as_deref() == Some("a") { "b" } else { "a" }.into()
    }

    /// The folder to boot. A trial is used up before it starts, so one that fails is not repeated.
    pub fn boot(&self) -> Result<Option<PathBuf>> {
        let slot = self.choose(|choice| {
            choice.booted = choice.trial.take().or(choice.default.clone());
            choice.booted.clone()
        })?;
        Ok(slot.map(|slot| self.0.join(slot)))
    }

    async fn stage(&self, image: &Path) -> Result<()> {
        let (other, is_running) =
            self.choose(|choice| (Self::other(choice), choice.booted != choice.default))?;
        ensure!(!is_running, "it runs from a slot that was never confirmed; reboot it");
        let (slot, image) = (self.0.join(other), image.to_owned());
        let unpack = move || {
            let _ = std::fs::remove_dir_all(&slot);
            tar::Archive::new(flate2::read::GzDecoder::new(std::fs::File::open(image)?))
                .unpack(&slot)
                .context("it is not a .tar.gz")?;
            Ok(rustix::fs::syncfs(std::fs::File::open(slot)?)?)
        };
        tokio::task::spawn_blocking(unpack).await?
    }
}

pub struct System<'a> {
    pub driver: OsDriver,
    pub state: &'a Path,
}

async fn run(line: &str, file: Option<&Path>) -> Result<String> {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).args(file);
    output_of(command).await
}

impl System<'_> {
    /// Writes the other slot. A reboot that comes unasked still boots this one.
    pub async fn stage(&self, image: &Path) -> Result<()> {
        match self.driver {
            OsDriver::Slots => Slots::at(self.state).stage(image).await,
            // What bootc has staged goes live at any reboot, so that waits until the node is drained.
            OsDriver::Bootc => run("bootc status --json --format-version=1", None).await.map(drop),
            OsDriver::Rauc => {
                run("rauc install", Some(image)).await?;
                run("rauc status mark-active booted", None).await.map(drop)
            }
        }
    }

    /// Has the next boot try the other slot.
    pub async fn activate(&self, image: &Path) -> Result<()> {
        match self.driver {
            OsDriver::Slots => {
                Slots::at(self.state).choose(|choice| choice.trial = Some(Slots::other(choice)))
            }
            OsDriver::Bootc => {
                run("bootc switch --transport oci-archive", Some(image)).await.map(drop)
            }
            OsDriver::Rauc => run("rauc status mark-active other", None).await.map(drop),
        }
    }

    pub async fn confirm(&self) -> Result<()> {
        match self.driver {
            OsDriver::Slots => Slots::at(self.state).choose(|choice| {
                if choice.default != choice.booted {
                    choice.previous = std::mem::replace(&mut choice.default, choice.booted.clone());
                }
            }),
            OsDriver::Bootc => Ok(()),
            OsDriver::Rauc => run("rauc status mark-good", None).await.map(drop),
        }
    }

    /// Has the next boot go back to the slot that ran before this one.
    pub async fn fall_back(&self) -> Result<()> {
        match self.driver {
            OsDriver::Slots => Slots::at(self.state).choose(|choice| {
                if choice.default == choice.booted {
                    choice.default = choice.previous.take();
                }
            }),
            OsDriver::Bootc => {
                // It swaps the order, so a second one would undo the first.
                let status: serde_json::Value = serde_json::from_str(
                    &run("bootc status --json --format-version=1", None).await?,
                )?;
                if status["status"]["rollbackQueued"] != true {
                    run("bootc rollback", None).await?;
                }
                Ok(())
            }
            OsDriver::Rauc => {
                run("rauc status mark-bad booted", None).await?;
                run("rauc status mark-active other", None).await.map(drop)
            }
        }
    }
}
