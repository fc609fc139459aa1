//! `farside site attach`.

use anyhow::Result;
use farside_api::site::{Mode, SiteSpec};
use serde_json::json;

use super::manage::ensure_site;
use super::token::{EnrolmentArgs, announce, mint};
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
    enrolment: EnrolmentArgs,
}

pub(super) async fn run(hub: &Hub, args: Args) -> Result<()> {
    let Args { site, image, require_approval, enrolment } = args;
    let spec = SiteSpec { mode: Mode::Attached, require_approval, ..SiteSpec::default() };
    let token = mint(hub, &ensure_site(hub, &site, spec).await?, enrolment, |_| {}).await?;
    announce(&token);
    // A JSON string is a YAML string, whatever it holds.
    let image = json!(image).to_string();
    print(&include_str!("agent.yaml").replace("@token@", token.expose()).replace("@image@", &image))
}
