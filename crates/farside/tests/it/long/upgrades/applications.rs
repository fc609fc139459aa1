//! Applications that move with the platform.

use farside_api::app::AppState::Applied;
use serde_json::json;

use crate::apps::{mute, values};
use crate::long::upgrades::dedicated_site;

const MANAGED: &str = "behavior: {platform_managed_app: yes}";

#[tokio::test]
#[ignore = "long; .ci/upgrades runs it"]
async fn a_platform_upgrade_takes_an_application_to_flux_form_or_back() {
    let (case, _sandbox) = dedicated_site("platform", 1, &[]).await;
    let web = || ("web", values(json!({"pod": true})));
    case.farside(&format!(
        "app upload {} --site site-1 --wait",
        case.armada("1.0-1", MANAGED, &[web()])
    ));
    case.farside("app apply platform --wait");
    let pods = case.pods("web").await;

    let early = format!("{MANAGED}\nk8s_upgrades: {{timing: pre}}");
    case.push("bad", "--application platform=2.0-1");
    case.is_blocked("upgrade site-1 --to bad", "the hub lacks platform 2.0-1");
    case.farside(&format!(
        "app upload --package-only {}",
        case.fluxed("2.0-1", &early, &[web(), ("new", mute())])
    ));
    case.wait_for_ready(&crate::long::sandboxes::nodes::site(), "Blocked", "say a word").await;
    case.is_blocked("retry site-1", "say a word");
    case.reaches(&case.app(), Applied, "1.0-1").await;

    case.farside(&format!(
        "app upload --package-only {}",
        case.fluxed("2.0-2", MANAGED, &[web(), ("new", json!({}))])
    ));
    case.push("good", "--application platform=2.0-2");
    case.completes("upgrade site-1 --to good");
    assert_eq!((case.word("new").await.as_deref(), case.pods("web").await), (Some("chart"), pods));
    // Its spec still names the first package, and applying that again must not undo the update.
    case.farside("app apply platform --wait");
    case.push("behind", "--application platform=1.0-1");
    case.completes("upgrade site-1 --to behind");
    case.reaches(&case.app(), Applied, "2.0-2").await;
}
