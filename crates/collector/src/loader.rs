//! gnmic's loaders `file` and `http`, which list targets again at an interval.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use farside_api::gnmic::GnmicDuration;
use farside_api::gnmic::rest::Entries;
use farside_api::{Error, Result, permanent, transient};
use serde_json::{Map, Value};
use tokio::io::AsyncReadExt;

use crate::config::{ConfigKeys, decode, unsupported};
use crate::engine::Engine;
use crate::file::{expand, from_process, with_lower_references};
use crate::http::HttpClient;

const MAX_LIST_BYTES: usize = 64 << 20;

enum Source {
    File(String),
    Http(Box<HttpClient>),
}

pub(crate) struct Loader {
    source: Source,
    start_delay: Duration,
    interval: Duration,
    /// References to variables in the list are filled in.
    expands: bool,
}

fn http_source(keys: &mut ConfigKeys, key: &str, timeout: Duration) -> Result<Source> {
    let mut client = HttpClient::read(keys, key, "", timeout)?;
    client.header("accept", "application/json")?;
    let username = keys.text("username", "")?;
    let password = keys.text("password", "")?;
    let scheme = keys.text("auth-scheme", "Bearer")?;
    if let Some(token) = keys.take::<Option<String>>("token")?.filter(|token| !token.is_empty()) {
        client.header("authorization", &format!("{scheme} {token}"))?;
    } else if !username.is_empty() && !password.is_empty() {
        let login = BASE64_STANDARD.encode(format!("{username}:{password}"));
        client.header("authorization", &format!("Basic {login}"))?;
    }
    Ok(Source::Http(client.into()))
}

impl Loader {
    pub fn read(entry: &Value) -> Result<(Self, ConfigKeys)> {
        let mut keys = ConfigKeys::new(entry)?;
        let type_ = keys.text("type", "")?;
        let seconds = match type_.as_str() {
            "file" => 30,
            "http" => 60,
            other => return Err(unsupported(&format!("the type {other:?}"))),
        };
        keys.refuse(&["template", "template-file", "on-add", "on-delete"])?;
        let interval = GnmicDuration::or(keys.take("interval")?, seconds);
        let start_delay = GnmicDuration::or(keys.take("start-delay")?, 0);
        let timeout = GnmicDuration::or(keys.take("timeout")?, 50);
        let source = match entry["path"].as_str().unwrap_or_default() {
            _ if type_ == "http" => http_source(&mut keys, "url", timeout)?,
            "" => return Err(permanent!("it needs a path")),
            path if path.contains("://") => http_source(&mut keys, "path", timeout)?,
            _ => Source::File(keys.take("path")?),
        };
        Ok((Self { source, start_delay, interval, expands: keys.take("expand-env")? }, keys))
    }

    async fn load(&mut self) -> Result<Entries> {
        let content = match &mut self.source {
            Source::Http(client) => {
                client.request(axum::http::Method::GET, Vec::new(), MAX_LIST_BYTES).await?
            }
            Source::File(path) => {
                let mut content = Vec::new();
                let read = async {
                    let file = tokio::fs::File::open(&path).await?;
                    file.take(MAX_LIST_BYTES as u64 + 1).read_to_end(&mut content).await
                };
                match read.await.map_err(|error| transient!("cannot read {path}: {error}"))? {
                    size if size > MAX_LIST_BYTES => {
                        return Err(permanent!("{path} is over 64 MiB"));
                    }
                    _ => content,
                }
            }
        };
        match farside_manifest::parse_document(&content).map_err(Error::permanent)? {
            // That is also how a file looks while it is being written.
            Value::Null => Err(transient!("the list is empty; to have no targets, write {{}}")),
            list => self.targets(&list),
        }
    }

    fn targets(&self, list: &Value) -> Result<Entries> {
        // So that an answer such as `{"error": "down"}` is not taken for a list.
        decode::<BTreeMap<String, Option<Map<_, _>>>>(list)?;
        let environment = self.expands.then(from_process);
        let target = |(name, mut entry): (String, Value)| {
            if let Some(environment) = &environment {
                expand(&mut entry, &name, environment).map_err(|error| error.context(&name))?;
            }
            Ok((name, with_lower_references(entry)))
        };
        decode::<Entries>(list)?.into_iter().map(target).collect()
    }

    /// A list that cannot be read changes nothing.
    pub async fn run(mut self, engine: &Engine) -> Infallible {
        tokio::time::sleep(self.start_delay).await;
        loop {
            match self.load().await {
                Ok(targets) => engine.set_loaded_targets(targets).await,
                Err(cause) => tracing::warn!(%cause, "the loader failed, and its targets stay"),
            }
            tokio::time::sleep(self.interval).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_list_is_taken_whole_or_not_at_all() {
        let targets = |expands: bool, list| {
            let (loader, _) =
                Loader::read(&json!({"type": "file", "path": "a", "expand-env": expands}))?;
            loader.targets(&list).map(|targets| json!(targets))
        };
        let list = json!({"A": {"outputs": ["Page"], "password": "${CARGO_PKG_NAME}"}, "b": null});
        for (expands, password) in [(true, env!("CARGO_PKG_NAME")), (false, "${CARGO_PKG_NAME}")] {
            let expected = json!({"A": {"outputs": ["page"], "password": password}, "b": null});
            assert_eq!(targets(expands, list.clone()), Ok(expected));
        }
        assert!(targets(false, json!({"a": {}, "error": "down"})).is_err());
    }
}
