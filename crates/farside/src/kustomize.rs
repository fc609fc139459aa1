//! Gives the package store the engine's kustomize.

use std::path::PathBuf;

use anyhow::Result;
use farside_cli::tools::engine_tools;
use farside_delivery::{Tools, kustomize_build};
use farside_manifest::Tree;
use futures::future::BoxFuture;
use serde_json::Value;
use tokio::sync::OnceCell;

pub struct LazyKustomize {
    programs: Option<PathBuf>,
    scratch: PathBuf,
    /// Where Flux delivers, nothing else needs these, so they are fetched on first use.
    tools: OnceCell<Tools>,
}

impl LazyKustomize {
    pub fn new(programs: Option<PathBuf>, scratch: PathBuf) -> Self {
        Self { programs, scratch, tools: OnceCell::new() }
    }
}

impl farside_apps::Kustomize for LazyKustomize {
    fn build<'a>(
        &'a self,
        tenant: &'a str,
        tree: Tree,
        path: Option<&'a str>,
    ) -> BoxFuture<'a, Result<Vec<Value>>> {
        Box::pin(async move {
            let fetch = || engine_tools(self.programs.as_deref(), self.scratch.clone());
            let tools = self.tools.get_or_try_init(fetch).await?;
            Ok(kustomize_build(tools, tenant, tree, path).await?)
        })
    }
}
