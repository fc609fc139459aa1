//! Logging in as a GitHub App: its private key is exchanged for a token that lasts an hour.

use jsonwebtoken::{Algorithm, EncodingKey, Header};
use serde_json::json;
use tokio_rustls::rustls::pki_types::PrivatePkcs1KeyDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use url::Url;

use crate::http::parse_url;
use crate::registry::TokenResponse;
use crate::secrets::Credentials;
use crate::{FetchError, FetchResult, Fetcher, HttpClient, SourceSecrets};

pub(super) async fn log_in(
    fetcher: &Fetcher,
    url: Url,
    secrets: &SourceSecrets,
) -> FetchResult<HttpClient> {
    let failed =
        |cause: &str| FetchError::Unauthorized(format!("the GitHub App in {secrets}: {cause}"));
    let keys = ["githubAppID", "githubAppInstallationID", "githubAppPrivateKey"];
    let [Some(app), Some(installation), Some(key)] = keys.map(|key| secrets.login_value(key))
    else {
        return Err(failed(
            "it needs the keys githubAppID, githubAppInstallationID and githubAppPrivateKey",
        ));
    };
    let installation: u64 =
        installation.parse().map_err(|_| failed("githubAppInstallationID is not a number"))?;
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({"iss": app, "iat": now - 60, "exp": now + 300});
    let jwt = PrivatePkcs1KeyDer::from_pem_slice(key.as_bytes()).ok().and_then(|key| {
        let key = EncodingKey::from_rsa_der(key.secret_pkcs1_der());
        jsonwebtoken::encode(&Header::new(Algorithm::RS256), &claims, &key).ok()
    });
    let jwt =
        jwt.ok_or_else(|| failed("githubAppPrivateKey is not the RSA key that GitHub gave"))?;
    let base = secrets.login_value("githubAppBaseURL");
    let base = parse_url(base.as_deref().unwrap_or("https://api.github.com"));
    let base = base.map_err(|cause| failed(&format!("githubAppBaseURL {cause}")))?;
    let api = HttpClient::with_credentials(fetcher, base, secrets, Credentials::Bearer(jwt))?;
    let tokens = api.join(&format!("app/installations/{installation}/access_tokens"));
    let tokens = tokens.map_err(|error| failed(error.message()))?;
    let body = api.post(tokens, "application/json", b"{}".into()).await;
    let body = body.map_err(|error| FetchError::Unauthorized(error.to_string()))?;
    let TokenResponse { token, .. } = serde_json::from_slice(&body).unwrap_or_default();
    let token = token.ok_or_else(|| failed("GitHub gave no token"))?;
    let credentials = Credentials::Basic("x-access-token".into(), token);
    HttpClient::with_credentials(fetcher, url, secrets, credentials)
}
