//! Getting helm and kustomize, which the embedded engine runs.

use std::path::{Path, PathBuf};

use anyhow::Result;
use farside_artifacts::{Mirrors, Program, Programs};
use farside_delivery::Tools;

pub(crate) const ENGINE_PROGRAMS: [Program; 2] = [Program::Helm, Program::Kustomize];

/// `installed` is a folder whose bin holds them; with none, they are fetched.
pub async fn engine_tools(installed: Option<&Path>, scratch: PathBuf) -> Result<Tools> {
    let mut programs = Programs::default();
    match installed {
        Some(folder) => programs.add_installed(&std::path::absolute(folder)?, &ENGINE_PROGRAMS),
        None => programs = Programs::get(&Mirrors::from_env()?, &ENGINE_PROGRAMS).await?,
    }
    Ok(Tools::new(programs.path(Program::Helm)?, programs.path(Program::Kustomize)?, scratch)?)
}
