//! `farside site attach`.

use anyhow::Result;
use farside_api::site::{Mode, SiteSpec};
use serde_json::json;

use super::manage::ensure_site;
use super::token::{Way, announce, mint};
use crate::connection::Hub;
use crate::output::print;

#[derive(clap::Args)]
pub struct Args {
    /// The site's name
    site: String,
    /// The agent's image, which `farside image` makes
    #[arg(long, default_value = crate::commands::image::DEFAULT_NAME)]
    image: String,
    /// Admit the agent only once `farside site approve` names it
    #[arg(long)]
    require_approval: bool,
    #[command(flatten)]
    way: Way,
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    let spec = SiteSpec {
        mode: Mode::Attached,
        require_approval: args.require_approval,
        ..SiteSpec::default()
    };
    let token = mint(hub, &ensure_site(hub, &args.site, spec).await?, args.way, |_| {}).await?;
    announce(&token);
    // A JSON string is a YAML string, whatever it holds.
    print(
        &include_str!("agent.yaml")
            .replace("@token@", token.expose())
            .replace("@image@", &json!(args.image).to_string()),
    )
}
