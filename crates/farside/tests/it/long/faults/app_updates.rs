//! An App's update, with the hub killed in the middle.

use farside_api::app::AppState::*;
use rustix::process::Signal;
use serde_json::json;

use crate::apps::{assert_contains, values};
use crate::faults::{renewals, signal_hub};
use crate::harness::Case;

#[tokio::test]
#[ignore = "long; .ci/faults runs it"]
async fn an_update_outlives_the_hub_and_an_aborted_one_goes_back() {
    let case = Case::alone("app-faults").await;
    let app = case.app();
    let pod = values(json!({"pod": true}));
    let gated = |gate: &str| values(json!({"pod": true, "gate": gate, "word": gate}));
    case.farside(&format!(
        "app upload {} --site site-1",
        case.armada("1.0-1", "", &[("web", pod), ("next", json!({}))])
    ));
    case.farside("app apply app-faults --wait");
    let pods = case.pods("web").await;

    case.farside(&format!(
        "app update {}",
        case.fluxed("2.0-1", "", &[("new", json!({})), ("web", gated("never"))])
    ));
    case.wait_for_ready(&app, "Progressing", "never").await;
    assert_contains(
        &case.farside("why app/app-faults.site-1"),
        &["is updating", "Pod/app-faults/p-web-"],
    );
    assert_contains(
        &case.refusal("app apply app-faults"),
        &["it is updating, which allows only: abort"],
    );
    assert_contains(
        &case.farside("app abort app-faults --wait"),
        &["is applied", "1.0-1 is back: it was aborted"],
    );
    assert_eq!((case.pods("web").await, case.word("new").await), (pods, None));

    let parts = [("web", gated("gate")), ("next", values(json!({"word": "after"})))];
    case.farside(&format!("app update {}", case.fluxed("3.0-1", "", &parts)));
    case.wait_for_ready(&app, "Progressing", "gate").await;
    signal_hub(&case, Signal::KILL);
    renewals(&case, 2).await;
    assert_eq!(case.word("next").await.unwrap(), "chart");
    case.open_gate().await;
    let status = case.reaches(&app, Applied, "3.0-1").await;
    assert_eq!(
        (status.cause, status.history.len(), case.word("next").await.unwrap().as_str()),
        (None, 3, "after")
    );
    case.delete(&app).await;
    assert_eq!(case.word("web").await, None);
}
