//! Whether a webhook is from the sender that a Receiver names.

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::hmac;
use axum::http::HeaderMap;
use farside_api::flux::ReceiverType::{self, *};

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// `signature` is `ALGORITHM=HEX`.
fn is_signed(signature: &str, token: &str, body: &[u8]) -> bool {
    let (algorithm, digits) = match signature.split_once('=') {
        Some(("sha1", digits)) => (hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, digits),
        Some(("sha256", digits)) => (hmac::HMAC_SHA256, digits),
        Some(("sha512", digits)) => (hmac::HMAC_SHA512, digits),
        _ => return false,
    };
    let key = hmac::Key::new(algorithm, token.as_bytes());
    hex::decode(digits).is_ok_and(|tag| hmac::verify(&key, body, &tag).is_ok())
}

pub(super) fn sign(token: &str, body: &[u8]) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, token.as_bytes());
    format!("sha256={}", hex::encode(hmac::sign(&key, body)))
}

/// Some senders prove nothing but that they know the path.
pub(super) fn is_authentic(
    sender: ReceiverType,
    token: &str,
    headers: &HeaderMap,
    body: &[u8],
) -> bool {
    let signs =
        |name| header(headers, name).is_some_and(|signature| is_signed(signature, token, body));
    let shows = |name| {
        header(headers, name).is_some_and(|shown| {
            verify_slices_are_equal(shown.as_bytes(), token.as_bytes()).is_ok()
        })
    };
    match sender {
        Generic | Dockerhub | Quay | Acr => true,
        GenericHmac => signs("x-signature"),
        Github | Bitbucket => signs("x-hub-signature-256") || signs("x-hub-signature"),
        Gitlab => shows("x-gitlab-token"),
        Harbor => shows("authorization"),
        Nexus => header(headers, "x-nexus-webhook-signature")
            .is_some_and(|digits| is_signed(&format!("sha1={digits}"), token, body)),
    }
}

pub(super) fn event_name(sender: ReceiverType, headers: &HeaderMap) -> Option<&str> {
    match sender {
        Github => header(headers, "x-github-event"),
        Gitlab => header(headers, "x-gitlab-event"),
        Bitbucket => header(headers, "x-event-key"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_sender_proves_itself_in_its_own_header() {
        // From the test vectors of RFC 2202 and RFC 4231.
        let body = b"what do ya want for nothing?";
        let sha1 = "effcdf6ae5eb2fa2d27416d5f184df9c259a7c79";
        let sha256 = "sha256=5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843";
        assert_eq!(sign("Jefe", body), sha256);
        for (sender, name, value) in [
            (GenericHmac, "x-signature", sha256),
            (Github, "x-hub-signature-256", sha256),
            (Github, "x-hub-signature", &format!("sha1={sha1}")),
            (Bitbucket, "x-hub-signature", sha256),
            (Gitlab, "x-gitlab-token", "Jefe"),
            (Harbor, "authorization", "Jefe"),
            (Nexus, "x-nexus-webhook-signature", sha1),
        ] {
            let headers = |name: &str| {
                HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())])
            };
            assert!(is_authentic(sender, "Jefe", &headers(name), body), "{sender:?}");
            assert!(!is_authentic(sender, "other", &headers(name), body), "{sender:?}");
            assert!(!is_authentic(sender, "Jefe", &headers("other"), body), "{sender:?}");
        }
    }
}
