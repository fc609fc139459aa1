//! The OpenAPI description of the nodes' API, with its schemas taken from the protocol's types.

use farside_link::protocol::{Application, Credential, News, Refusal, Sync, TUNNEL};
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::route;

pub fn openapi() -> Value {
    let mut types = SchemaSettings::openapi3().into_generator();
    let body = |schema: schemars::Schema| json!({"application/json": {"schema": schema}});
    let (application, sync) =
        (body(types.subschema_for::<Application>()), body(types.subschema_for::<Sync>()));
    let (credential, news) =
        (body(types.subschema_for::<Credential>()), body(types.subschema_for::<News>()));
    let refusal = json!({"description": "A refusal, with its reason.", "content": body(types.subschema_for::<Refusal>())});
    let bytes = json!({"application/octet-stream": {}});
    let tunnel = format!(
        "Upgrades to {TUNNEL}: yamux, with one HTTP exchange on each stream. Needs the hub's certificate."
    );

    let mut paths = json!({});
    for (resource, method, summary, request, code, answer) in [
        (
            "registrations",
            "post",
            "Registers the node. Needs a token. Repeating it changes nothing.",
            Some(application),
            "201",
            credential.clone(),
        ),
        (
            "agent",
            "get",
            "The agent of the site's Release. Needs a token. Range may be bytes=N-.",
            None,
            "200",
            bytes.clone(),
        ),
        (
            "certificate",
            "post",
            "A new certificate for a registered node, whether or not it has a valid one.",
            None,
            "200",
            credential,
        ),
        ("tunnel", "get", &tunnel, None, "101", json!({})),
        (
            "sync",
            "post",
            "Reports, and waits for news. Only inside a tunnel.",
            Some(sync),
            "200",
            news,
        ),
        (
            "blobs/{digest}",
            "get",
            "A file of the site's Release. Only inside a tunnel. Range may be bytes=N-.",
            None,
            "200",
            bytes,
        ),
    ] {
        let path = route(resource);
        let names =
            path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
        let parameters: Vec<_> = names.map(|name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string"}})).collect();
        let mut operation = json!({
            "summary": summary,
            "parameters": parameters,
            "responses": {code: {"description": "Done.", "content": answer}, "default": refusal},
        });
        if let Some(content) = request {
            operation["requestBody"] = json!({"required": true, "content": content});
        }
        if summary.contains("Needs a token") {
            operation["security"] = json!([{"token": []}]);
        }
        paths[path][method] = operation;
    }
    let description = "What a node asks of its hub. Every request is over TLS with a client certificate, self-signed at first, whose key is the node's identity.";
    json!({
        "openapi": "3.0.3",
        "info": {"title": "Farside node API", "version": "v1", "description": description},
        "paths": paths,
        "components": {
            "schemas": types.take_definitions(true),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer", "bearerFormat": "JWT"}},
        },
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_published_description_is_current() {
        let published: serde_json::Value =
            serde_json::from_str(include_str!("../../../../docs/openapi.json")).unwrap();
        assert!(published == super::openapi(), "run `farside openapi > docs/openapi.json`");
    }
}
