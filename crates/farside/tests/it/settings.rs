//! Flags and variables that change what the hub and the downloads do.

use serde_json::json;

use crate::bare::Bare;
use crate::harness::{Case, FARSIDE, failed, logged};
use crate::manifests::*;

#[tokio::test]
async fn a_flag_overrides_the_guess_about_flux() {
    let bare = Bare::start("engine-flag").await;
    let engine_is = async |choice: &str| {
        let (mut hub, log) = bare.start_hub(&format!("--engine {choice}"));
        let log = logged(&log, "the engine is o").await;
        hub.kill().await.unwrap();
        assert!(log.contains(&format!("the engine is {choice}")), "{log}");
    };
    engine_is("off").await;
    bare.put(&merged(flux_controller(), json!({"metadata": {"namespace": "default"}}))).await;
    engine_is("on").await;
}

/// The sandbox's origin has no packages, so its 404 shows that a request got through.
#[tokio::test]
async fn downloads_honour_the_proxy_and_ca_variables() {
    let case = Case::new("downloads").await;
    let (secure, authority) = case.origin.secure_url("debian").unwrap();
    std::fs::write(case.file("ca.crt"), authority).unwrap();
    for (mirror, variable, value) in [
        (secure.as_str(), "SSL_CERT_FILE", case.file("ca.crt").display().to_string()),
        ("http://127.0.0.1:1/debian", "HTTP_PROXY", case.origin.url("")),
    ] {
        let mut fetch = std::process::Command::new(FARSIDE);
        fetch.arg("programs").env_clear().env("FARSIDE_CACHE", case.file("cache"));
        fetch.env("FARSIDE_DEBIAN_MIRROR", mirror);
        assert!(failed(fetch.output().unwrap()).contains("cannot fetch"));
        let error = failed(fetch.env(variable, value).output().unwrap());
        assert!(error.contains("the mirror has neither"), "{variable}: {error}");
    }
}
