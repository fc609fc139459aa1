//! The programs that Farside runs: from pinned packages, unpacked in a private cache.

mod cache;
mod catalog;
mod debian;
mod download;
mod relocate;
mod supply;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

pub use catalog::Program;
pub use relocate::RUNTIME_PREFIX;
pub use supply::Supply;

/// Programs that are ready to run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Programs(BTreeMap<Program, Located>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Located {
    path: PathBuf,
    /// The unpacked packages that it comes from; none if it was found on PATH.
    packages: Vec<PathBuf>,
}

impl Programs {
    /// Downloads what is not cached. One error names everything that this machine lacks.
    pub async fn get(supply: &Supply, wanted: &[Program]) -> Result<Self> {
        Self::get_with(supply, wanted, &[]).await
    }

    /// Like `get`, with a minor version such as 1.33 for the packages of some programs.
    pub async fn get_with(
        supply: &Supply,
        wanted: &[Program],
        minors: &[(Program, &str)],
    ) -> Result<Self> {
        let mut pins = catalog::pins()?;
        for (program, minor) in minors {
            let name = program.packages()[0];
            let is_usual = supply.choose(&pins[name]).is_some_and(|pin| {
                ['-', '_'].iter().any(|mark| pin.file_name().contains(&format!("{mark}{minor}.")))
            });
            match pins.remove(&format!("{name}@{minor}")) {
                Some(builds) => drop(pins.insert(name.into(), builds)),
                None => anyhow::ensure!(
                    is_usual,
                    "no build of {} {minor:?} is pinned; see `farside release build --help`",
                    program.name()
                ),
            }
        }
        let (mut found, mut missing) = (BTreeMap::new(), Vec::new());
        let mut packaged = Vec::new();
        for &program in wanted {
            let chosen: Option<Vec<_>> = (program.packages().iter())
                .map(|name| Some((*name, supply.choose(pins.get(*name)?)?)))
                .collect();
            match chosen {
                Some(packages) => packaged.push((program, packages)),
                None => match find_on_path(program.name()).filter(|path| program.accepts(path)) {
                    Some(path) => {
                        drop(found.insert(program, Located { path, packages: Vec::new() }))
                    }
                    None => missing.push(program.requirement()),
                },
            }
        }
        if !missing.is_empty() {
            bail!(
                "this machine lacks {}. Install them on PATH with your distribution's package manager, \
                 or set FARSIDE_DEBIAN_MIRROR to use Debian's builds",
                missing.join(", ")
            );
        }
        for (program, pins) in packaged {
            let mut packages = Vec::new();
            for (name, pin) in pins {
                let unpacked = cache::unpacked(supply, name, pin).await;
                packages.push(unpacked.with_context(|| format!("cannot get the package {name}"))?);
            }
            let candidates = ["bin", "usr/bin", "usr/sbin", "lib/cni"]
                .map(|bin| packages[0].join(bin).join(program.file()));
            let path = candidates.into_iter().find(|path| path.is_file()).with_context(|| {
                format!(
                    "{} holds no {}; delete it to fetch it again",
                    packages[0].display(),
                    program.file()
                )
            })?;
            found.insert(program, Located { path, packages });
        }
        Ok(Self(found))
    }

    fn located(&self, program: Program) -> Result<&Located> {
        self.0.get(&program).with_context(|| format!("{} was not fetched", program.name()))
    }

    pub fn path(&self, program: Program) -> Result<&Path> {
        Ok(&self.located(program)?.path)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Program, &Path)> {
        self.0.iter().map(|(program, located)| (*program, located.path.as_path()))
    }

    /// A command that dies with this process and sees none of its environment.
    pub fn command(&self, program: Program) -> Result<Command> {
        let mut command = crate::tied_command(self.path(program)?);
        self.lend_libraries(program, &mut command)?;
        Ok(command)
    }

    /// The folders of the libraries that came with `program`.
    pub fn libraries(&self, program: Program) -> Result<Vec<PathBuf>> {
        let packages = self.located(program)?.packages.iter();
        let folders =
            packages.flat_map(|root| [root.join("lib"), root.join("usr/lib/x86_64-linux-gnu")]);
        Ok(folders.filter(|folder| folder.is_dir()).collect())
    }

    /// Lets `command`, and what it starts, find the libraries that came with `program`.
    pub fn lend_libraries(&self, program: Program, command: &mut Command) -> Result<()> {
        let folders = self.libraries(program)?;
        if let Some(extensions) = folders.iter().map(|f| f.join("xtables")).find(|f| f.is_dir()) {
            command.env("XTABLES_LIBDIR", extensions);
        }
        if !folders.is_empty() {
            command.env("LD_LIBRARY_PATH", std::env::join_paths(folders)?);
        }
        Ok(())
    }

    /// The files that `program` needs to run elsewhere, by their path under `bin` or `lib` there.
    pub fn files(&self, program: Program) -> Result<BTreeMap<String, PathBuf>> {
        let path = self.path(program)?;
        let mut files = BTreeMap::from([(format!("bin/{}", program.name()), path.to_owned())]);
        match program {
            Program::Iptables => files.extend(
                ["save", "restore"].map(|verb| (format!("bin/iptables-{verb}"), path.into())),
            ),
            Program::Etcd => files.extend(
                Some(path.with_file_name("etcdutl"))
                    .filter(|tool| tool.is_file())
                    .map(|tool| ("bin/etcdutl".into(), tool)),
            ),
            Program::CniPlugins => files.extend(
                ["host-local", "loopback"]
                    .map(|name| (format!("bin/{name}"), path.with_file_name(name))),
            ),
            _ => {}
        }
        for (folder, inner) in
            self.libraries(program)?.iter().flat_map(|folder| [(folder, ""), (folder, "xtables/")])
        {
            for entry in std::fs::read_dir(folder.join(inner)).into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if name.contains(".so") && entry.path().is_file() {
                    files.insert(format!("lib/{inner}{name}"), entry.path());
                }
            }
        }
        Ok(files)
    }

    /// Notes programs that lie under `root`, as [`Programs::files`] lays them out.
    pub fn add_installed(&mut self, root: &Path, programs: &[Program]) {
        for program in programs {
            self.0.insert(
                *program,
                Located {
                    path: root.join("bin").join(program.name()),
                    packages: vec![root.into()],
                },
            );
        }
    }

    /// The version of a program that came from a pinned package.
    pub fn version(&self, program: Program) -> Result<Option<String>> {
        let Some(package) = self.located(program)?.packages.first() else { return Ok(None) };
        let pins = catalog::pins()?;
        let builds = pins.values().flat_map(|builds| builds.debian.iter().chain(&builds.conda));
        let pin =
            builds.into_iter().find(|pin| package.to_string_lossy().ends_with(&pin.sha256[..12]));
        let is_version = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit());
        Ok(pin
            .and_then(|pin| pin.file_name().split(['-', '_', '~']).find(is_version))
            .map(String::from))
    }
}

/// Where system programs and CNI plugins lie, which PATH often omits.
const USUAL_PLACES: [&str; 5] =
    ["/usr/sbin", "/sbin", "/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

/// The real file behind a name on PATH.
pub fn find_on_path(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(USUAL_PLACES.map(PathBuf::from));
    let runs = |file: &PathBuf| {
        file.metadata().is_ok_and(|m| m.is_file() && m.permissions().mode() & 0o111 != 0)
    };
    folders.map(|folder| folder.join(name)).find(runs)?.canonicalize().ok()
}
