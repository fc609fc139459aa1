//! `farside appset render`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use farside_api::Object;
use farside_manifest::leaves;
use serde::Serialize;
use serde_json::Value;

use super::{Given, Inputs, as_document, merged};
use crate::commands::site::inventory;
use crate::output::{Output, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Inputs,
    /// Sites, as `farside site create -f` takes them, beside those among the objects
    #[arg(long, value_name = "FILE")]
    inventory: Option<PathBuf>,
    /// Show this site alone
    #[arg(long)]
    site: Option<String>,
    /// Do not mask passwords and the like
    #[arg(long)]
    show_secrets: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Rendered {
    app_set: String,
    site: String,
    /// Why it gets no App.
    blocked: Option<String>,
    values: Vec<Origin>,
}

#[derive(Serialize)]
struct Origin {
    path: String,
    value: Value,
    layer: String,
}

impl Args {
    pub(super) fn run(self) -> Result<()> {
        let (sets, mut sites) = self.files.read()?;
        for entry in
            self.inventory.as_deref().map(inventory::read).transpose()?.into_iter().flatten()
        {
            sites.push(Object::from_value(entry.manifest(sets[0].object.namespace()))?);
        }
        sites.retain(|site| self.site.as_ref().is_none_or(|name| name == site.name()));
        let wanted = self.site.as_ref().map(|name| format!(" called {name}")).unwrap_or_default();
        ensure!(
            !sites.is_empty(),
            "the input holds no Site{wanted}; add it with -f or --inventory"
        );
        let mut all = Vec::new();
        for set in &sets {
            let is_near = |site: &&Object| {
                let namespaces = [site.namespace(), set.object.namespace()];
                namespaces[0] == namespaces[1] || namespaces.contains(&"")
            };
            let picked =
                sites.iter().filter(is_near).filter(|site| set.spec.selector.matches(site));
            all.extend(picked.map(|site| self.render(set, site)));
        }
        let describe = |own: &Rendered| {
            let row = |origin: &Origin| {
                [origin.path.clone(), origin.value.to_string(), origin.layer.clone()]
            };
            match &own.blocked {
                Some(why) => format!("{} at {} is blocked: {why}", own.app_set, own.site),
                None => format!(
                    "{} at {}\n{}",
                    own.app_set,
                    own.site,
                    table(["PATH", "VALUE", "LAYER"], own.values.iter().map(row))
                ),
            }
        };
        self.output.print(&all, || match &all[..] {
            [] => format!("The selector picks no site{wanted}"),
            all => all.iter().map(describe).collect::<Vec<_>>().join("\n\n"),
        })
    }

    fn render(&self, set: &Given, site: &Object) -> Rendered {
        let layers = set.renderer.check(site).and_then(|()| set.renderer.overrides(site));
        let (blocked, layers) = (layers.as_ref().err().cloned(), layers.unwrap_or_default());
        let documents: Vec<_> =
            layers.iter().map(|(name, entry)| (*name, as_document(entry))).collect();
        let paths: Vec<_> =
            documents.iter().map(|(name, document)| (*name, leaves(document))).collect();
        let whole = merged(layers.iter().map(|(_, entry)| entry));
        let values = leaves(&whole).into_iter().map(|(path, leaf)| Origin {
            layer: paths
                .iter()
                .rfind(|(_, own)| own.contains_key(&path))
                .map_or("", |(name, _)| name)
                .into(),
            value: if leaf.is_secret && !self.show_secrets {
                "***".into()
            } else {
                leaf.value.clone()
            },
            path,
        });
        Rendered {
            app_set: set.object.name().into(),
            site: site.name().into(),
            blocked,
            values: values.collect(),
        }
    }
}
