//! Who a request says it is from, once it reaches a site.

use axum::http::{HeaderMap, HeaderValue, header};
use farside_api::{Result, permanent};

use crate::access::{Grant, MASTERS, Principal, SITE_CREDENTIAL_USER};

pub(crate) const TROUBLESHOOTERS: &str = "farside:troubleshooters";

/// A ServiceAccount or a node of the hub must not pass for the site's own of the same name.
fn name_at_site(name: &str) -> String {
    let is_common = matches!(name, MASTERS | "system:authenticated");
    let is_reserved = ["system:", "farside:", "hub:"].iter().any(|prefix| name.starts_with(prefix));
    if is_reserved && !is_common { format!("hub:{name}") } else { name.into() }
}

/// Drops the caller's credentials and whatever they claimed to be, and says who they are.
pub(crate) fn set_headers(headers: &mut HeaderMap, caller: &Principal, grant: Grant) -> Result<()> {
    // Flux narrows a site's credential so, by serviceAccountName. Dropping that would widen it.
    let account = headers.get("impersonate-user").and_then(|user| user.to_str().ok());
    let account =
        account.filter(|user| user.starts_with("system:serviceaccount:")).map(String::from);
    let claims = |name: &&header::HeaderName| {
        ["impersonate-", "x-remote-"].iter().any(|start| name.as_str().starts_with(start))
    };
    let claimed = Vec::from_iter(headers.keys().filter(claims).cloned());
    for name in claimed.into_iter().chain([header::AUTHORIZATION]) {
        headers.remove(name);
    }
    // A header that Connection lists is dropped by any proxy further on, and ours must arrive.
    if headers.remove(header::CONNECTION).is_some() && headers.contains_key(header::UPGRADE) {
        headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    }
    let (user, mut groups) = match caller {
        Principal::SiteCredential if let Some(account) = account => (account, Vec::new()),
        Principal::SiteCredential => (SITE_CREDENTIAL_USER.into(), vec![MASTERS.into()]),
        Principal::User(user) if grant.as_self => (
            name_at_site(&user.username),
            user.groups.iter().map(|group| name_at_site(group)).collect(),
        ),
        // Rights that the site gives this name are only for those who may come as themselves.
        Principal::User(user) => (format!("{TROUBLESHOOTERS}:{}", user.username), Vec::new()),
    };
    groups.extend(grant.troubleshoots.then(|| TROUBLESHOOTERS.into()));
    // A name with spaces around it would arrive as another, and an empty one as the agent's own.
    let value = |name: &String| {
        let is_exact = !name.is_empty() && name.trim() == name;
        let value = HeaderValue::from_bytes(name.as_bytes()).ok().filter(|_| is_exact);
        value.ok_or_else(|| permanent!("the name {name:?} cannot be passed to a site"))
    };
    headers.insert("impersonate-user", value(&user)?);
    for group in &groups {
        headers.append("impersonate-group", value(group)?);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn sent(name: &str, group: &str, as_self: bool) -> Result<Vec<String>> {
        let user = json!({"username": name, "groups": [group]});
        let principal = Principal::User(serde_json::from_value(user).unwrap());
        let claimed = "authorization impersonate-user impersonate-group impersonate-extra-a x-remote-user connection";
        let header = |name: &str| (name.parse().unwrap(), HeaderValue::from_static("root"));
        let mut headers: HeaderMap = claimed.split(' ').map(header).collect();
        set_headers(&mut headers, &principal, Grant { as_self, troubleshoots: !as_self })?;
        let mut sent: Vec<_> =
            headers.values().map(|value| value.to_str().unwrap().to_owned()).collect();
        sent.sort();
        Ok(sent)
    }

    #[test]
    fn only_the_callers_own_name_arrives() {
        assert_eq!(sent("user-1", "ops", true).unwrap(), ["ops", "user-1"]);
        assert_eq!(
            sent("system:node:a", "farside:troubleshooters", true).unwrap(),
            ["hub:farside:troubleshooters", "hub:system:node:a"]
        );
        assert_eq!(
            sent("user-1", "ops", false).unwrap(),
            ["farside:troubleshooters", "farside:troubleshooters:user-1"]
        );
        for unfit in ["", " system:admin", "a\r\nb"] {
            assert!(sent(unfit, "ops", true).is_err());
        }
    }
}
