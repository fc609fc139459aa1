//! A GitHub App's way in: its private key buys a token that lasts an hour.

use farside_api::flux::Reason;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::{Value, json};
use tokio_rustls::rustls::pki_types::{PrivatePkcs1KeyDer, pem::PemObject};
use url::Url;

use crate::halt::Halt;
use crate::source::web::{Credentials, parse_url};
use crate::source::{Keys, Remote, Web};

const REFUSED: Reason = Reason::AuthenticationFailed;

pub(super) async fn remote(web: &Web, url: Url, keys: &Keys) -> Result<Remote, Halt> {
    let fault =
        |why: &str| Halt::Failed(REFUSED, format!("the GitHub App in {}: {why}", keys.name()));
    let [Some(app), Some(installation), Some(key)] =
        ["githubAppID", "githubAppInstallationID", "githubAppPrivateKey"].map(|key| keys.text(key))
    else {
        return Err(fault(
            "it needs the keys githubAppID, githubAppInstallationID and githubAppPrivateKey",
        ));
    };
    let installation: u64 =
        installation.parse().map_err(|_| fault("githubAppInstallationID is not a number"))?;
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({"iss": app, "iat": now - 60, "exp": now + 300});
    let proof = PrivatePkcs1KeyDer::from_pem_slice(key.as_bytes()).ok().and_then(|key| {
        let key = EncodingKey::from_rsa_der(key.secret_pkcs1_der());
        jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key).ok()
    });
    let proof =
        proof.ok_or_else(|| fault("githubAppPrivateKey is not the RSA key that GitHub gave"))?;

    let base = keys.text("githubAppBaseURL").unwrap_or_else(|| "https://api.github.com".into());
    let base = parse_url(&base).map_err(|why| fault(&format!("githubAppBaseURL {why}")))?;
    let api = web.remote_with(base, keys, Credentials::Bearer(proof))?;
    let tokens = api
        .at(&format!("app/installations/{installation}/access_tokens"))
        .map_err(|why| fault(&why))?;
    let answer = api.post(tokens, "application/json", b"{}".into(), REFUSED).await?;
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    let token = answer["token"].as_str().ok_or_else(|| fault("GitHub gave no token"))?;
    web.remote_with(url, keys, Credentials::Basic("x-access-token".into(), token.into()))
}
