//! Changing the operating system, which has two slots: one runs while the other is written.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use farside_api::release::OsDriver;
use farside_artifacts::RUNTIME_PREFIX;
use serde::{Deserialize, Serialize};

use crate::{output_of, write_private};

/// A program that an OS may bring, which must succeed for it to count as healthy.
const HEALTH_CHECK: &str = "/etc/farside/check-health";
const BOOTC_STATUS: &str = "bootc status --json --format-version=1";
const CHECK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(10);

/// IMAGE_VERSION, or else VERSION_ID.
pub fn version() -> String {
    let os_release = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let field =
        |key| os_release.lines().find_map(|line| Some(line.strip_prefix(key)?.trim_matches('"')));
    field("IMAGE_VERSION=").or(field("VERSION_ID=")).unwrap_or("unknown").into()
}

/// Made on first use, in a folder that a reboot empties.
pub fn boot_id() -> Result<String> {
    let file = Path::new(RUNTIME_PREFIX).join("boot-id");
    if !file.exists() {
        write_private(file.clone(), std::fs::read("/proc/sys/kernel/random/uuid")?)?;
    }
    Ok(std::fs::read_to_string(file)?)
}

pub async fn check_health() -> Result<()> {
    if Path::new(HEALTH_CHECK).exists() {
        let checked =
            tokio::time::timeout(CHECK_TIMEOUT, output_of(Command::new(HEALTH_CHECK))).await;
        checked.context("its OS's own check timed out")?.context("its OS's own check fails")?;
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
struct BootConfig {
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

    fn update<T>(&self, change: impl FnOnce(&mut BootConfig) -> T) -> Result<T> {
        let file = self.0.join("boot.json");
        let mut boot = match std::fs::read(&file) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                BootConfig { version: 1, ..BootConfig::default() }
            }
            text => serde_json::from_slice(&text?)?,
        };
        let name = file.display();
        ensure!(boot.version == 1, "{name} has a format that this Farside does not know");
        let result = change(&mut boot);
        write_private(file, serde_json::to_vec(&boot)?).map(|_| result)
    }

    fn other_slot(boot: &BootConfig) -> String {
        if boot.default.as_deref() == Some("a") { "b" } else { "a" }.into()
    }

    /// The folder to boot. A trial is used up before it starts, so one that fails is not repeated.
    pub fn boot(&self) -> Result<Option<PathBuf>> {
        let slot = self.update(|boot| {
            boot.booted = boot.trial.take().or(boot.default.clone());
            boot.booted.clone()
        })?;
        Ok(slot.map(|slot| self.0.join(slot)))
    }

    async fn stage(&self, image: &Path) -> Result<()> {
        let (other, is_running) =
            self.update(|boot| (Self::other_slot(boot), boot.booted != boot.default))?;
        ensure!(!is_running, "it runs from a slot that was never confirmed; reboot it");
        let slot = self.0.join(other);
        let image = image.to_owned();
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

#[derive(Deserialize)]
struct BootcHost {
    status: Option<BootcStatus>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct BootcStatus {
    rollback_queued: Option<bool>,
}

pub struct Updater<'a> {
    pub driver: OsDriver,
    pub state: &'a Path,
}

async fn run(line: &str, file: Option<&Path>) -> Result<String> {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).args(file);
    output_of(command).await
}

impl Updater<'_> {
    /// Writes the other slot. An unplanned reboot still boots this one.
    pub async fn stage(&self, image: &Path) -> Result<()> {
        match self.driver {
            OsDriver::Slots => Slots::at(self.state).stage(image).await,
            // What bootc has staged goes live at any reboot, so that waits until the node is drained.
            OsDriver::Bootc => run(BOOTC_STATUS, None).await.map(drop),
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
                Slots::at(self.state).update(|boot| boot.trial = Some(Slots::other_slot(boot)))
            }
            OsDriver::Bootc => {
                run("bootc switch --transport oci-archive", Some(image)).await.map(drop)
            }
            OsDriver::Rauc => run("rauc status mark-active other", None).await.map(drop),
        }
    }

    pub async fn confirm(&self) -> Result<()> {
        match self.driver {
            OsDriver::Slots => Slots::at(self.state).update(|boot| {
                if boot.default != boot.booted {
                    boot.previous = std::mem::replace(&mut boot.default, boot.booted.clone());
                }
            }),
            OsDriver::Bootc => Ok(()),
            OsDriver::Rauc => run("rauc status mark-good", None).await.map(drop),
        }
    }

    /// Has the next boot go back to the slot that ran before this one.
    pub async fn roll_back(&self) -> Result<()> {
        match self.driver {
            OsDriver::Slots => Slots::at(self.state).update(|boot| {
                if boot.default == boot.booted {
                    boot.default = boot.previous.take();
                }
            }),
            OsDriver::Bootc => {
                // It swaps the order, so a second one would undo the first.
                let host: BootcHost = serde_json::from_str(&run(BOOTC_STATUS, None).await?)?;
                if host.status.and_then(|status| status.rollback_queued) != Some(true) {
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
