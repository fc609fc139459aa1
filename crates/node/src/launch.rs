//! All that one program is started with: its command, and the file that it reads.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{Service, write_private};

/// A changed command is what restarts a program, so this variable follows its file.
const CONFIGURED_AT_ENV: &str = "FARSIDE_CONFIGURED_AT";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LaunchSpec {
    service: Service,
    file: Option<ConfigFile>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ConfigFile {
    pub path: PathBuf,
    pub text: String,
    /// From this marker on, the text follows the Site's spec or the machine, and not the agent's
    /// code.
    pub live_from: Option<String>,
}

impl From<Command> for LaunchSpec {
    fn from(command: Command) -> Self {
        Self { service: (&command).into(), file: None }
    }
}

impl ConfigFile {
    fn fixed_part(&self) -> &str {
        let end = self.live_from.as_ref().and_then(|marker| self.text.find(marker));
        &self.text[..end.unwrap_or(self.text.len())]
    }
}

impl LaunchSpec {
    pub(crate) fn with_file(command: Command, file: ConfigFile) -> Self {
        Self { file: Some(file), ..command.into() }
    }

    /// The launch spec of `service` as it runs now, with the file that is on disk.
    pub fn running(&self, service: &Service) -> Self {
        let read = |file: &ConfigFile| ConfigFile {
            text: std::fs::read_to_string(&file.path).unwrap_or_default(),
            ..file.clone()
        };
        let mut service = service.clone();
        service.env.remove(CONFIGURED_AT_ENV);
        Self { service, file: self.file.as_ref().map(read) }
    }

    /// Whether the two differ in more than the live part of their file.
    pub fn differs_from(&self, other: &Self) -> bool {
        self.service != other.service
            || self.file.as_ref().map(ConfigFile::fixed_part)
                != other.file.as_ref().map(ConfigFile::fixed_part)
    }

    /// Writes its file, and gives the service that should run in place of `running`. That is the same
    /// one if nothing has changed.
    pub fn install(&self, running: Option<&Service>) -> Result<Service> {
        let mut service = self.service.clone();
        let Some(file) = &self.file else { return Ok(service) };
        let needs_timestamp = running.is_none_or(|running| {
            running.env.contains_key(CONFIGURED_AT_ENV) || self.running(running) != *self
        });
        let written = write_private(file.path.clone(), &file.text)?.metadata()?.modified()?;
        if needs_timestamp {
            let time = written.duration_since(std::time::UNIX_EPOCH)?.as_millis();
            service.env.insert(CONFIGURED_AT_ENV.into(), time.to_string());
        }
        Ok(service)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_restarts_a_program_and_logins_are_no_new_configuration() {
        let folder = tempfile::tempdir().unwrap();
        let launch = |flag: &str, text: &str| {
            let mut command = Command::new("program");
            command.arg(flag);
            let path = folder.path().join("file");
            let file = ConfigFile { path, text: text.into(), live_from: Some("login".into()) };
            LaunchSpec::with_file(command, file)
        };
        // As the first release left a kubelet.
        let running = launch("a", "").service;
        write_private(folder.path().join("file"), "x login 1").unwrap();
        for (flag, text, differs) in [
            ("a", "x login 2", false),
            ("a", "x ", false),
            ("b", "x login 1", true),
            ("a", "y login 1", true),
            ("a", "", true),
        ] {
            let desired = launch(flag, text);
            assert_eq!(desired.differs_from(&desired.running(&running)), differs, "{flag} {text}");
        }
        assert_eq!(launch("a", "x login 1").install(Some(&running)).unwrap(), running);
        let changed = launch("a", "y").install(Some(&running)).unwrap();
        assert_ne!(changed, running);
        assert_eq!(launch("a", "y").install(Some(&changed)).unwrap(), changed);
    }
}
