//! Which site a request is for: by its path, or failing that by its TLS name.

use axum::http::Uri;
use farside_api::{ObjectRef, is_dns_label, kinds};
use farside_link::tls::DOMAIN;

/// The site, and the address to ask it for.
pub(crate) fn site_and_uri(uri: &Uri, server_name: Option<&str>) -> Option<(ObjectRef, Uri)> {
    let (namespace, name, path) = match uri.path().strip_prefix("/sites/") {
        Some(rest) => {
            let mut parts = rest.splitn(3, '/');
            (parts.next()?, parts.next()?, parts.next().unwrap_or_default())
        }
        None => {
            let (name, namespace) =
                server_name?.strip_suffix(DOMAIN)?.strip_suffix('.')?.split_once('.')?;
            (namespace, name, uri.path().strip_prefix('/')?)
        }
    };
    let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let onward = Uri::builder().path_and_query(format!("/{path}{query}")).build().ok()?;
    (is_dns_label(namespace) && is_dns_label(name))
        .then(|| (ObjectRef::new(kinds::SITE, namespace, name), onward))
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_path_names_the_site_or_else_the_tls_name_does() {
        for (uri, server_name, expected) in [
            ("/sites/t/a/api/v1?watch=1", "b.u.farside.internal", Some("Site/t/a /api/v1?watch=1")),
            ("/sites/t/a", "", Some("Site/t/a /")),
            ("/readyz", "b.u.farside.internal", Some("Site/u/b /readyz")),
            ("https://elsewhere/sites/t/a/api", "", Some("Site/t/a /api")),
            ("/readyz", "hub.farside.internal", None),
            ("/sites/../a/api", "", None),
            ("/sites/t", "", None),
        ] {
            let found = super::site_and_uri(&uri.parse().unwrap(), Some(server_name))
                .map(|(site, uri)| format!("{site} {uri}"));
            assert_eq!(found.as_deref(), expected, "{uri}");
        }
    }
}
