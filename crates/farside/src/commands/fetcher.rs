//! Lends the engine's ways to repositories and registries to the library of packages.

use std::path::PathBuf;

use farside_api::Digest;
use farside_api::app::{ChartSource, GitSource, Image};
use farside_apps::{Fetch, Fetched, Login};
use farside_artifacts::Blobs;
use farside_delivery::{Fetcher, Tools};
use serde_json::Value;
use tokio::sync::OnceCell;

use super::controllers::tools;

pub struct Lent {
    fetcher: Fetcher,
    programs: Option<PathBuf>,
    scratch: PathBuf,
    /// Where Flux delivers, nothing else needs these, so they are got on first use.
    tools: OnceCell<Tools>,
}

impl Lent {
    pub fn new(programs: Option<PathBuf>, scratch: PathBuf) -> Self {
        Self { fetcher: Fetcher::default(), programs, scratch, tools: OnceCell::new() }
    }
}

impl Fetch for Lent {
    fn file<'a>(&'a self, url: &'a str, login: Login) -> Fetched<'a, Vec<u8>> {
        Box::pin(self.fetcher.file(url, login))
    }

    fn chart<'a>(&'a self, source: &'a ChartSource, login: Login) -> Fetched<'a, Vec<u8>> {
        Box::pin(self.fetcher.chart(source, login))
    }

    fn folder<'a>(
        &'a self,
        tenant: &'a str,
        source: &'a GitSource,
        login: Login,
    ) -> Fetched<'a, Vec<Value>> {
        Box::pin(async {
            let got = self
                .tools
                .get_or_try_init(|| tools(self.programs.as_deref(), self.scratch.clone()));
            let tools = got.await.map_err(|error| format!("{error:#}"))?;
            self.fetcher.folder(tools, tenant, source, login).await
        })
    }

    fn image<'a>(&'a self, image: &'a Image, login: Login, to: &'a Blobs) -> Fetched<'a, Digest> {
        Box::pin(self.fetcher.image(image, login, to))
    }
}
