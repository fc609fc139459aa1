//! The programs that Farside runs: from pinned packages, unpacked in a private cache.

mod cache;
mod catalog;
mod debian;
mod download;
mod relocate;
mod sources;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
pub use catalog::Program;
pub use relocate::RUNTIME_PREFIX;
use serde::{Deserialize, Serialize};
pub use sources::Mirrors;

/// Programs that are ready to run.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Programs(BTreeMap<Program, Installed>);

#[derive(Debug, Clone, Serialize, Deserialize)]
struct Installed {
    path: PathBuf,
    /// The unpacked packages that it comes from; none if it was found on PATH.
    packages: Vec<PathBuf>,
}

impl Programs {
    /// Downloads what is not cached. One error names everything that this machine lacks.
    pub async fn get(sources: &Mirrors, wanted: &[Program]) -> Result<Self> {
        Self::get_with(sources, wanted, &[]).await
    }

    /// Like `get`, with a minor version such as 1.33 for the packages of some programs.
    pub async fn get_with(
        sources: &Mirrors,
        wanted: &[Program],
        minors: &[(Program, &str)],
    ) -> Result<Self> {
        let mut pins = catalog::pins()?;
        for (program, minor) in minors {
            let name = program.packages()[0];
            let is_default = sources.select_build(&pins[name]).is_some_and(|pin| {
                let has = |separator| pin.file_name().contains(&format!("{separator}{minor}."));
                has('-') || has('_')
            });
            match pins.remove(&format!("{name}@{minor}")) {
                Some(builds) => drop(pins.insert(name.into(), builds)),
                None => anyhow::ensure!(
                    is_default,
                    "no build of {} {minor:?} is pinned; see `farside release build --help`",
                    program.name()
                ),
            }
        }
        let mut found = BTreeMap::new();
        let mut missing = Vec::new();
        let mut packaged = Vec::new();
        for &program in wanted {
            let chosen: Option<Vec<_>> = (program.packages().iter())
                .map(|name| Some((*name, sources.select_build(pins.get(*name)?)?)))
                .collect();
            if let Some(packages) = chosen {
                packaged.push((program, packages));
            } else if let Some(path) =
                find_on_path(program.name()).filter(|path| program.accepts(path))
            {
                found.insert(program, Installed { path, packages: Vec::new() });
            } else {
                missing.push(program.requirement());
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
                let unpacked = cache::unpacked(sources, name, pin).await;
                packages.push(unpacked.with_context(|| format!("cannot get the package {name}"))?);
            }
            let candidates = ["bin", "usr/bin", "usr/sbin", "lib/cni"]
                .map(|bin| packages[0].join(bin).join(program.file()));
            let path = candidates.into_iter().find(|path| path.is_file()).with_context(|| {
                let package = packages[0].display();
                format!("{package} holds no {}; delete it to fetch it again", program.file())
            })?;
            found.insert(program, Installed { path, packages });
        }
        Ok(Self(found))
    }

    fn installed(&self, program: Program) -> Result<&Installed> {
        self.0.get(&program).with_context(|| format!("{} was not fetched", program.name()))
    }

    pub fn path(&self, program: Program) -> Result<&Path> {
        Ok(&self.installed(program)?.path)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Program, &Path)> {
        self.0.iter().map(|(program, installed)| (*program, installed.path.as_path()))
    }

    /// A command that dies with this process and sees none of its environment.
    pub fn command(&self, program: Program) -> Result<Command> {
        let mut command = crate::child_command(self.path(program)?);
        self.set_library_path(program, &mut command)?;
        Ok(command)
    }

    /// The folders of the libraries that came with `program`.
    pub fn libraries(&self, program: Program) -> Result<Vec<PathBuf>> {
        let packages = self.installed(program)?.packages.iter();
        let folders =
            packages.flat_map(|root| [root.join("lib"), root.join("usr/lib/x86_64-linux-gnu")]);
        Ok(folders.filter(|folder| folder.is_dir()).collect())
    }

    /// Lets `command`, and what it starts, find the libraries that came with `program`.
    pub fn set_library_path(&self, program: Program, command: &mut Command) -> Result<()> {
        let folders = self.libraries(program)?;
        let mut xtables = folders.iter().map(|folder| folder.join("xtables"));
        if let Some(extensions) = xtables.find(|folder| folder.is_dir()) {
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
        let alias = |name: &str| (format!("bin/{name}"), path.to_owned());
        let sibling = |name: &str| (format!("bin/{name}"), path.with_file_name(name));
        match program {
            Program::Iptables => files.extend(["iptables-save", "iptables-restore"].map(alias)),
            Program::Etcd if path.with_file_name("etcdutl").is_file() => {
                files.extend([sibling("etcdutl")])
            }
            Program::CniPlugins => files.extend(["host-local", "loopback"].map(sibling)),
            _ => {}
        }
        let libraries = self.libraries(program)?;
        for (folder, subfolder) in
            libraries.iter().flat_map(|folder| [(folder, ""), (folder, "xtables/")])
        {
            for entry in std::fs::read_dir(folder.join(subfolder)).into_iter().flatten().flatten() {
                let name = entry.file_name().to_string_lossy().into_owned();
                if name.contains(".so") && entry.path().is_file() {
                    files.insert(format!("lib/{subfolder}{name}"), entry.path());
                }
            }
        }
        Ok(files)
    }

    /// Adds programs that are installed under `root`, as [`Programs::files`] lays them out.
    pub fn add_installed(&mut self, root: &Path, programs: &[Program]) {
        for program in programs {
            let path = root.join("bin").join(program.name());
            self.0.insert(*program, Installed { path, packages: vec![root.into()] });
        }
    }

    /// The version of a program that came from a pinned package.
    pub fn version(&self, program: Program) -> Result<Option<String>> {
        let Some(package) = self.installed(program)?.packages.first() else { return Ok(None) };
        let pins = catalog::pins()?;
        let mut builds = pins.values().flat_map(|builds| builds.debian.iter().chain(&builds.conda));
        let pin = builds.find(|pin| package.to_string_lossy().ends_with(&pin.sha256[..12]));
        let is_version = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit());
        let version = pin.and_then(|pin| pin.file_name().split(['-', '_', '~']).find(is_version));
        Ok(version.map(String::from))
    }
}

/// Where system programs and CNI plugins are, which PATH often omits.
const SYSTEM_PATHS: [&str; 5] =
    ["/usr/sbin", "/sbin", "/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"];

/// The real file behind a name on PATH.
pub fn find_on_path(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(SYSTEM_PATHS.map(PathBuf::from));
    let is_executable = |file: &PathBuf| {
        file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    folders.map(|folder| folder.join(name)).find(is_executable)?.canonicalize().ok()
}
