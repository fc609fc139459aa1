//! Helm's records in a real PostgreSQL.

use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use axum::Router;
use axum::routing::get;
use farside_api::{ObjectRef, flux_crds, kinds};
use farside_artifacts::{Mirrors, Program, Programs, Store};
use farside_cluster::{Clusters, TrustedNamespaces, ensure_crds};
use farside_delivery::Tools;
use farside_node::{Authority, Identity};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use super::{command, read, secret, serve};
use crate::bare::Bare;
use crate::harness::{Case, eventually, free_port, has, in_separate_process, succeeded};
use crate::lapsed_lease::lead_during;
use crate::leadership::freeze_in_an_install;
use crate::manifests::*;

/// An id that no file of ours belongs to, for servers that refuse to run as root.
const NOBODY: u32 = 65534;
const PASSWORD: &str = r"it's a \ horse";

/// It runs until dropped.
struct Database {
    port: u16,
    _server: tokio::process::Child,
    home: tempfile::TempDir,
}

impl Database {
    async fn start() -> Self {
        let port = free_port();
        let home = tempfile::tempdir().unwrap();
        let folder = home.path();
        let server = Authority::open(folder, "ca")
            .unwrap()
            .issue("server", Identity::user("server"), vec!["127.0.0.1".into()])
            .unwrap();
        std::fs::write(folder.join("password"), PASSWORD).unwrap();
        let is_root = rustix::process::geteuid().is_root();
        if is_root {
            succeeded(
                Command::new("chown")
                    .args(["-R", &NOBODY.to_string()])
                    .arg(folder)
                    .output()
                    .unwrap(),
            );
        }
        let unprivileged = |line: &str| {
            let mut command = command(folder, line);
            if is_root {
                command.uid(NOBODY).gid(NOBODY);
            }
            command
        };
        succeeded(
            unprivileged("initdb -D data -U helm -A scram-sha-256 --pwfile password --no-sync")
                .output()
                .unwrap(),
        );
        let tls = format!(
            "--ssl=on --ssl_cert_file={} --ssl_key_file={}",
            server.certificate.display(),
            server.key.display()
        );
        // It is ended by SIGKILL, which would leave its segments in /dev/shm.
        let memory = "--dynamic_shared_memory_type=mmap";
        let _server = serve(
            unprivileged(&format!(
                "postgres -D data -h 127.0.0.1 -p {port} --unix_socket_directories= {memory} {tls}"
            )),
            folder,
            port,
        )
        .await;
        Self { port, _server, home }
    }

    fn login(&self, password: &str) -> Value {
        let authority = read(self.home.path().join("pki/ca.crt"));
        secret(
            "sql",
            json!({"host": "127.0.0.1", "port": self.port.to_string(), "database": "postgres", "username": "helm", "password": password, "ca.crt": authority}),
        )
    }

    fn psql(&self) -> Command {
        let line = format!("psql -At -h 127.0.0.1 -p {} -U helm postgres", self.port);
        let mut psql = command(self.home.path(), &line);
        psql.env("PGPASSWORD", PASSWORD);
        psql
    }

    fn ask(&self, statement: &str) -> String {
        succeeded(self.psql().args(["-c", statement]).output().unwrap())
    }

    fn records(&self) -> String {
        self.ask("SELECT status FROM releases_v1 ORDER BY version")
    }

    /// Waits for so many sessions to be as `condition` says.
    async fn has_sessions(&self, count: usize, condition: &str) {
        let statement = format!("SELECT pid FROM pg_stat_activity WHERE {condition}");
        eventually(&statement, async || self.ask(&statement).lines().count() == count).await;
    }

    /// Until the result is dropped, records can be read, and an update cannot even be prepared.
    async fn lock(&self) -> tokio::process::Child {
        let mut psql = tokio::process::Command::from(self.psql());
        psql.args(["-q", "-c", "BEGIN; LOCK releases_v1 IN EXCLUSIVE MODE", "-f", "-"]);
        let psql = psql.stdin(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        self.has_sessions(1, "state = 'idle in transaction' AND query LIKE 'BEGIN; LOCK%'").await;
        psql
    }
}

fn storage(secret: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {"farside.dev/helm-sql-storage": secret}}})
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn helm_keeps_its_records_in_postgresql() {
    let case = Case::new("sql").await;
    let database = Database::start().await;
    case.open_gate().await;
    case.publish("1.0.0", &[("templates/a.yaml", deployment("web", gated()))]).await;
    case.apply(database.login("wrong-horse")).await;
    let spec = json!({"upgrade": {"timeout": "2s", "remediation": {"remediateLastFailure": true}}});
    let name = case.apply(merged(release(case.name, spec), storage(Some("sql")))).await;
    assert!(
        !json!(case.wait_for_ready(&name, "StateError", "password authentication failed").await)
            .to_string()
            .contains("horse")
    );
    case.apply(database.login(PASSWORD)).await;
    let function = case.apply(function(case.name)).await;
    case.wait_for_ready(&function, "Ready", "").await;
    case.site
        .merge_patch(
            &case.at_site(kinds::DEPLOYMENT, "web"),
            &json!({"spec": {"template": {"spec": {"nodeSelector": {"a": "b"}}}}}),
        )
        .await
        .unwrap();
    case.wait_for_ready(&function, "NotReady", "cannot be scheduled").await;
    case.site
        .merge_patch(
            &case.at_site(kinds::DEPLOYMENT, "web"),
            &json!({"spec": {"template": {"spec": {"nodeSelector": null}}}}),
        )
        .await
        .unwrap();

    let twin = case
        .apply(named("sql-twin", merged(release(case.name, json!({})), storage(Some("sql")))))
        .await;
    case.wait_for_ready(&twin, "StateError", "in the same database").await;
    case.delete(&twin).await;
    case.hub.merge_patch(&name, &storage(None)).await.unwrap();
    case.wait_for_ready(&name, "InvalidSpec", "a release that is installed").await;
    case.hub.merge_patch(&name, &storage(Some("sql"))).await.unwrap();

    case.publish("2.0.0", &[("templates/a.yaml", deployment("web", unpullable()))]).await;
    case.wait_for_ready(&name, "RollbackSucceeded", "").await;
    assert_eq!(database.records(), "superseded\nfailed\ndeployed\n");
    assert_eq!(case.site.list(&kinds::SECRET, "", "owner=helm,name=sql").await.unwrap().len(), 0);
    case.delete(&name).await;
    assert!(database.records().is_empty() && !case.site_has(kinds::DEPLOYMENT, "web").await);
}

#[tokio::test]
#[ignore = "long; .ci/servers runs it"]
async fn the_helm_of_a_frozen_leader_records_nothing_more() {
    let case = Case::new("frozen-sql").await;
    let database = Database::start().await;
    let plain = json!({"stringData": {"ca.crt": null, "sslmode": "disable"}});
    let login = merged(database.login(PASSWORD), plain);
    freeze_in_an_install(&case, &[login], storage(Some("sql")), false).await;
    assert_eq!(database.records(), "pending-install\n");
}

/// Runs the engine in this process, and gives it a release of the Deployment `web`.
async fn deliver_here(bare: &Bare, database: &Database) -> ObjectRef {
    let packed =
        chart("1.0.0", &[("templates/a.yaml", deployment("web", json!({})))]).pack().unwrap();
    let index = json!({"apiVersion": "v1", "entries": {"app": [{"name": "app", "version": "1.0.0", "urls": ["app.tgz"]}]}});
    let charts =
        Router::new().route("/index.yaml", get(index.to_string())).route("/app.tgz", get(packed));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let source = json!({"spec": {"url": format!("http://{}", listener.local_addr().unwrap()), "interval": "1h"}});
    tokio::spawn(axum::serve(listener, charts).into_future());

    let both = [Program::Helm, Program::Kustomize];
    let programs = Programs::get(&Mirrors::from_env().unwrap(), &both).await.unwrap();
    let [helm, kustomize] = both.map(|program| programs.path(program).unwrap());
    let tools = Tools::new(helm, kustomize, bare.folder.join("scratch")).unwrap();
    let store = Store::open(&bare.folder.join("artifacts")).unwrap();
    ensure_crds(&bare.cluster, flux_crds()).await.unwrap();
    tokio::spawn(farside_delivery::run(
        Clusters::new(bare.cluster.clone(), TrustedNamespaces::Everyone),
        store,
        tools,
        None,
    ));

    bare.put_in_default(database.login(PASSWORD)).await;
    bare.put_in_default(object(&kinds::HELM_REPOSITORY, "default", source)).await;
    bare.put_in_default(merged(
        release("default", json!({"kubeConfig": null})),
        storage(Some("sql")),
    ))
    .await
}

#[test]
#[ignore = "long; .ci/servers runs it"]
fn a_lapsed_leader_marks_no_record_as_failed() {
    in_separate_process(&[], async {
        let bare = Bare::start("lapsed-sql").await;
        let database = Database::start().await;
        let update = "query LIKE 'UPDATE releases_v1 SET body%'";
        let until_it_updates = async {
            let name = deliver_here(&bare, &database).await;
            has(&bare.cluster, &name, "Ready=Unknown/Progressing", "web").await;
            let lock = database.lock().await;
            let stuck = json!({"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded"});
            let status = json!({"status": {"observedGeneration": 1, "conditions": [stuck]}});
            let web = ObjectRef::new(kinds::DEPLOYMENT, "default", "web");
            bare.cluster.merge_patch_status(&web, &status).await.unwrap();
            database.has_sessions(1, &format!("{update} AND wait_event_type = 'Lock'")).await;
            lock
        };
        drop(lead_during(&bare, until_it_updates).await);
        database.has_sessions(0, update).await;
        assert_eq!(database.records(), "deployed\n");
    });
}
