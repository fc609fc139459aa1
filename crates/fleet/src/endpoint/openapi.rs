//! The OpenAPI description of the nodes' API, with its schemas taken from the protocol's types.

use farside_link::protocol::{
    Credential, EnrolRequest, HubError, SyncRequest, SyncResponse, TUNNEL,
};
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::route;

pub fn openapi() -> Value {
    let mut types = SchemaSettings::openapi3().into_generator();
    let body = |schema: schemars::Schema| json!({"application/json": {"schema": schema}});
    let application = body(types.subschema_for::<EnrolRequest>());
    let sync = body(types.subschema_for::<SyncRequest>());
    let credential = body(types.subschema_for::<Credential>());
    let response = body(types.subschema_for::<SyncResponse>());
    let refusal = json!({"description": "A refusal, with its reason.", "content": body(types.subschema_for::<HubError>())});
    let bytes = json!({"application/octet-stream": {}});
    let tunnel = format!(
        "Upgrades to {TUNNEL}: yamux, with one HTTP exchange on each stream. Needs the hub's certificate."
    );

    let register = "Registers the node. Needs a token. Repeating it changes nothing.";
    let agent = "The agent of the site's Release. Needs a token. Range may be bytes=N-.";
    let renew = "A new certificate for a registered node, whether or not it has a valid one.";
    let report = "Reports, and waits for news. Only inside a tunnel.";
    let blob = "A file of the site's Release. Only inside a tunnel. Range may be bytes=N-.";
    let mut paths = json!({});
    for (resource, method, summary, request, code, answer) in [
        ("registrations", "post", register, Some(application), "201", credential.clone()),
        ("agent", "get", agent, None, "200", bytes.clone()),
        ("certificate", "post", renew, None, "200", credential),
        ("tunnel", "get", &tunnel, None, "101", json!({})),
        ("sync", "post", report, Some(sync), "200", response),
        ("blobs/{digest}", "get", blob, None, "200", bytes),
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
