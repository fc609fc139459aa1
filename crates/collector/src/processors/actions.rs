//! What `event-trigger` runs. Only the collector's file defines actions, and never its API.

use std::io::Write;
use std::time::Duration;

use axum::http::Method;
use farside_api::gnmic::{GnmicDuration, Labels};
use farside_api::{Error, Result, permanent, transient};
use serde_json::{Map, Value, json};

use crate::config::{ConfigKeys, unsupported};
use crate::event::Event;
use crate::http::HttpClient;
use crate::script::{Data, Language, Script};

const MAX_RESPONSE_BYTES: usize = 1 << 20;
const SCRIPT_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Action {
    name: String,
    kind: ActionKind,
}

enum ActionKind {
    Http { method: Method, url: Script, body: Script, headers: Labels, timeout: Duration },
    Template { template: Script, output: String },
    Script { program: String, arguments: Vec<String> },
}

fn template(keys: &mut ConfigKeys, key: &str, default: &str) -> Result<Script> {
    Script::new(Language::Template, keys.text(key, default)?).map_err(|error| error.context(key))
}

impl Action {
    pub fn read(name: &str, keys: &mut ConfigKeys) -> Result<Self> {
        let kind = match keys.text("type", "")?.as_str() {
            "http" => ActionKind::Http {
                method: (keys.text("method", "GET")?.to_uppercase().parse())
                    .map_err(|_| permanent!("method: it must be one of HTTP's"))?,
                url: template(keys, "url", "")?,
                body: template(keys, "body", "{{ json . }}")?,
                headers: keys.take("headers")?,
                timeout: GnmicDuration::or(keys.take("timeout")?, 5),
            },
            "template" => {
                let default = match keys.text("template-file", "")?.as_str() {
                    "" => "{{ . }}".into(),
                    file => std::fs::read_to_string(file)
                        .map_err(|error| transient!("cannot read {file}: {error}"))?,
                };
                let template = template(keys, "template", &default)?;
                ActionKind::Template { template, output: keys.take("output")? }
            }
            "script" => {
                let shell = keys.text("shell", "/bin/bash")?;
                let command = vec!["-c".into(), keys.take("command")?];
                match keys.text("file", "")? {
                    file if file.is_empty() => {
                        ActionKind::Script { program: shell, arguments: command }
                    }
                    program => ActionKind::Script { program, arguments: Vec::new() },
                }
            }
            other => return Err(unsupported(&format!("the type {other:?}"))),
        };
        Ok(Self { name: keys.text("name", name)?, kind })
    }

    /// `results` are those of the actions before it.
    async fn run(
        &self,
        event: &Event,
        results: &Map<String, Value>,
        vars: &Map<String, Value>,
    ) -> Result<Value> {
        let fields =
            [("Env", results), ("Vars", vars)].into_iter().filter(|(_, map)| !map.is_empty());
        let text = Value::from_iter(fields.map(|(name, map)| (name, map.clone()))).to_string();
        let input = Data { events: vec![event.clone()], text: text.into(), ..Data::default() };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        match &self.kind {
            ActionKind::Http { method, url, body, headers, timeout } => {
                let mut client = HttpClient::new(&text(&url.run(&input)?.text), *timeout)?;
                headers.iter().try_for_each(|(name, value)| client.header(name, value))?;
                let body = body.run(&input)?.text;
                Ok(text(&client.request(method.clone(), body, MAX_RESPONSE_BYTES).await?).into())
            }
            ActionKind::Template { template, output } => {
                let rendered = template.run(&input)?.text;
                let written = match output.as_str() {
                    "" => Ok(()),
                    "stdout" => {
                        std::io::stdout().write_all(&rendered).and(std::io::stdout().flush())
                    }
                    file => std::fs::write(file, &rendered),
                };
                written.map_err(|error| transient!("cannot write to {output}: {error}"))?;
                Ok(text(&rendered).into())
            }
            ActionKind::Script { program, arguments } => {
                let variable = |(name, value): (&String, &Value)| {
                    (name.replace('-', "_"), value.as_str().map_or(value.to_string(), String::from))
                };
                let mut command = tokio::process::Command::new(program);
                command.args(arguments).envs(results.iter().chain(vars).map(variable));
                let run = tokio::time::timeout(SCRIPT_TIMEOUT, command.kill_on_drop(true).output());
                let output = run.await.map_err(Error::transient)?.map_err(Error::transient)?;
                match (output.status.success(), output.stderr.is_empty()) {
                    (false, _) => Err(transient!("{program} ended with {}", output.status)),
                    (true, true) => Ok(json!({"stdout": text(&output.stdout)})),
                    (true, false) => Ok(json!({"stderr": text(&output.stderr)})),
                }
            }
        }
    }
}

/// In order, until one fails.
pub(super) async fn run_actions(
    actions: &[Action],
    event: Event,
    vars: &Map<String, Value>,
) -> Result<()> {
    let mut results = Map::new();
    for action in actions {
        let result = action.run(&event, &results, vars).await;
        results.insert(action.name.clone(), result.map_err(|error| error.context(&action.name))?);
    }
    Ok(())
}
