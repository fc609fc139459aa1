//! The sandboxes that tests share, and one test's view of them.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use farside_api::{Kind, Object, ObjectRef, READY, kinds};
use farside_artifacts::{Mirrors, Program, Programs};
use farside_cluster::{Cluster, Observer};
use farside_sandbox::{Layout, Options, Origin, Sandbox};
use farside_testkit::PanicGuard;
use serde_json::{Value, json};

use crate::manifests::{self, tree};

pub const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");
pub const TIMEOUT: Duration = Duration::from_secs(120);

static SHARED: LazyLock<Layout> = LazyLock::new(|| start("shared"));
/// Tests that start clusters of their own take turns.
pub static HEAVY: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
static DISTURBED: LazyLock<Layout> = LazyLock::new(|| start("disturbed"));
static DISTURBED_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// A folder for a sandbox of one test's own, which takes gigabytes. When this is dropped the
/// sandbox stops, and only its logs stay.
pub struct DedicatedSandbox {
    pub layout: &'static Layout,
    _panics: PanicGuard,
    _lock: tokio::sync::MutexGuard<'static, ()>,
}

impl DedicatedSandbox {
    pub async fn folder(name: &str) -> Self {
        let _lock = HEAVY.lock().await;
        let layout = Box::leak(Box::new(Layout::new(&fresh_folder(name)).unwrap()));
        Self { _panics: PanicGuard::new(Some(layout.root())), layout, _lock }
    }
}

impl Drop for DedicatedSandbox {
    fn drop(&mut self) {
        stop(self.layout.root());
        remove_large_files(self.layout.root());
    }
}

fn stop(folder: &Path) {
    if folder.join("sandbox.json").exists() {
        let _ = Command::new(FARSIDE).args(["sandbox", "down", "--dir"]).arg(folder).status();
    }
}

/// Deletes each large file below a folder, but for logs.
fn remove_large_files(folder: &Path) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(found) if found.is_dir() && entry.file_name() != "log" => {
                remove_large_files(&entry.path())
            }
            Ok(found) if found.len() > 1 << 20 => drop(std::fs::remove_file(entry.path())),
            _ => {}
        }
    }
}

/// An empty folder that is kept, with its logs, until the next run.
pub fn fresh_folder(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let layout = Layout::new(&folder).unwrap();
    stop(&folder);
    farside_sandbox::remove(&layout, FARSIDE.as_ref()).unwrap();
    folder
}

/// The sandbox goes down by itself when this process ends.
pub fn start(name: &'static str) -> Layout {
    let start = move || {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let options = Options {
                folder: fresh_folder(name),
                sites: 1,
                nodes: 1,
                hubs: 1,
                executable: FARSIDE.into(),
            };
            let mut sandbox = Sandbox::launch(options).await.unwrap();
            sandbox.ready(|_| {}).await.unwrap();
            Box::leak(Box::new(sandbox)).layout().clone()
        })
    };
    std::thread::spawn(start).join().unwrap()
}

pub async fn pinned(wanted: Program) -> PathBuf {
    let programs = Programs::get(&Mirrors::from_env().unwrap(), &[wanted]).await;
    programs.unwrap().path(wanted).unwrap().into()
}

pub fn free_port() -> u16 {
    farside_sandbox::free_port().unwrap()
}

/// What a command printed, if it succeeded.
pub fn succeeded(output: Output) -> String {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    assert!(output.status.success(), "{}\n{}", text(&output.stdout), text(&output.stderr));
    assert!(!text(&output.stderr).contains(" panicked at "), "{}", text(&output.stderr));
    text(&output.stdout)
}

/// What a command complained of, if it failed.
pub fn failed(output: Output) -> String {
    assert!(!output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(!stderr.contains(" panicked at "), "{stderr}");
    stderr.into()
}

/// Waits for a file to hold `words`, and gives all of it.
pub async fn logged(file: &Path, words: &str) -> String {
    let read = || std::fs::read_to_string(file).unwrap_or_default();
    eventually(&format!("{words:?} in {}", file.display()), async || read().contains(words)).await;
    read()
}

/// Neither the machine's proxy nor its own bucket may take a test's requests.
pub fn keep_on_loopback(command: &mut Command) {
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
        command.env_remove(name);
    }
    let direct = ["NO_PROXY", "no_proxy"].map(|name| std::env::var(name).unwrap_or_default());
    command.env("NO_PROXY", format!("127.0.0.1,{}", direct.join(",")));
}

/// Runs the calling test again, alone, for one that changes what its whole process may do.
pub fn in_separate_process(variables: &[(&str, &str)], test: impl Future<Output = ()>) {
    const IS_ALONE: &str = "FARSIDE_TEST_IS_ALONE";
    if std::env::var_os(IS_ALONE).is_some() {
        let patiently = async { tokio::time::timeout(2 * TIMEOUT, test).await };
        return tokio::runtime::Runtime::new().unwrap().block_on(patiently).unwrap();
    }
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.env(IS_ALONE, "1").args(["--include-ignored", "--exact"]);
    keep_on_loopback(again.arg(std::thread::current().name().unwrap()));
    let output = again.envs(variables.iter().copied()).output().unwrap();
    let output = String::from_utf8_lossy(&output.stdout);
    assert!(output.contains("ok. 1 passed"), "{output}");
}

/// Asks until it holds, for what cannot be watched.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let ask = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    };
    assert!(tokio::time::timeout(TIMEOUT, ask).await.is_ok(), "never happened: {what}");
}

pub async fn until(
    cluster: &Arc<Cluster>,
    name: &ObjectRef,
    holds: impl Fn(Option<&Object>) -> bool,
) -> Object {
    let observer = Observer::default();
    let mut last = None;
    let watch = async {
        loop {
            if let Ok(found) = observer.get(cluster, name).await {
                last = found;
                if holds(last.as_deref()) {
                    return;
                }
            }
            observer.changed().await;
        }
    };
    let outcome = tokio::time::timeout(TIMEOUT, watch).await;
    assert!(outcome.is_ok(), "{name} never got there: {:#}", json!(last));
    last.as_deref().cloned().unwrap_or_default()
}

/// Waits for a condition of the present generation, given as `Type=Status/Reason`, with these words.
pub async fn has(cluster: &Arc<Cluster>, name: &ObjectRef, expected: &str, words: &str) -> Object {
    let has = |found: &Object| {
        found.conditions().iter().any(|condition| {
            format!("{}={:?}/{}", condition.type_, condition.status, condition.reason) == expected
                && condition.message.contains(words)
                && condition.observed_generation == Some(found.generation())
        })
    };
    until(cluster, name, |found| found.is_some_and(has)).await
}

/// One test. Its name is that of its objects on the hub, its repositories, and its namespace at
/// the site.
pub struct Case {
    pub name: &'static str,
    pub layout: &'static Layout,
    pub origin: Origin,
    pub hub: Arc<Cluster>,
    pub site: Arc<Cluster>,
    _panics: PanicGuard,
    _lock: Option<tokio::sync::MutexGuard<'static, ()>>,
}

impl Case {
    pub async fn new(name: &'static str) -> Self {
        Self::on(&SHARED, name, None).await
    }

    /// For a test that needs a sandbox to itself, to break it or to count its writes.
    pub async fn alone(name: &'static str) -> Self {
        let lock = DISTURBED_LOCK.lock().await;
        Self::on(&DISTURBED, name, Some(lock)).await
    }

    pub async fn on(
        layout: &'static Layout,
        name: &'static str,
        _lock: Option<tokio::sync::MutexGuard<'static, ()>>,
    ) -> Self {
        static NAMES: std::sync::Mutex<Vec<(&Path, &str)>> = std::sync::Mutex::new(Vec::new());
        let is_taken = NAMES.lock().unwrap().contains(&(layout.root(), name));
        assert!(!is_taken, "two tests are called {name}, and would share their objects");
        NAMES.lock().unwrap().push((layout.root(), name));
        let hub = layout.connect("hub").await.unwrap();
        let site = layout.connect("site-1").await.unwrap();
        site.apply("test", &manifests::object(&kinds::NAMESPACE, name, json!({}))).await.unwrap();
        Self {
            name,
            layout,
            origin: Origin::from_layout(layout).unwrap(),
            hub,
            site,
            _panics: PanicGuard::new(Some(layout.root())),
            _lock,
        }
    }

    pub fn object_ref(&self, kind: Kind) -> ObjectRef {
        ObjectRef::new(kind, "default", self.name)
    }

    pub fn at_site(&self, kind: Kind, name: &str) -> ObjectRef {
        ObjectRef::new(kind, self.name, name)
    }

    /// Applies to the hub; in `default` unless the manifest says otherwise.
    pub async fn apply(&self, mut manifest: Value) -> ObjectRef {
        if manifest["metadata"]["namespace"].is_null() && manifest["kind"] != "Namespace" {
            manifest["metadata"]["namespace"] = "default".into();
        }
        self.hub.apply("test", &manifest).await.unwrap().object_ref()
    }

    pub async fn change(&self, name: &ObjectRef, spec: Value) {
        self.hub.merge_patch(name, &json!({"spec": spec})).await.unwrap();
    }

    /// Waits until Ready describes the present generation, with this reason and these words.
    pub async fn wait_for_ready(&self, name: &ObjectRef, reason: &str, words: &str) -> Object {
        let says = |found: &Object| {
            let conditions = found.conditions();
            let ready =
                conditions.get(READY).filter(|ready| ready.is_for_generation(found.generation()));
            ready.is_some_and(|ready| ready.reason == reason && ready.message.contains(words))
        };
        until(&self.hub, name, |found| found.is_some_and(says)).await
    }

    /// As `apply`, at the site.
    pub async fn put(&self, manifest: &Value) -> ObjectRef {
        self.site.apply("test", manifest).await.unwrap().object_ref()
    }

    /// As `change`, at the site.
    pub async fn edit(&self, name: &ObjectRef, spec: Value) {
        self.site.merge_patch(name, &json!({"spec": spec})).await.unwrap();
    }

    pub async fn has(&self, name: &ObjectRef, expected: &str, words: &str) -> Object {
        has(&self.site, name, expected, words).await
    }

    pub async fn wait_for_deletion(&self, name: &ObjectRef) {
        until(&self.site, name, |found| found.is_none()).await;
    }

    /// Requests a reconcile, and waits for it.
    pub async fn reconcile(&self, name: &ObjectRef) -> Object {
        let request = farside_link::random_hex(4);
        let annotations = json!({"reconcile.fluxcd.io/requestedAt": request});
        self.hub
            .merge_patch(name, &json!({"metadata": {"annotations": annotations}}))
            .await
            .unwrap();
        until(&self.hub, name, |found| {
            found.unwrap().text("/status/lastHandledReconcileAt") == Some(&request)
        })
        .await
    }

    /// An object in this test's namespace at the site.
    pub async fn fetch(&self, kind: Kind, name: &str) -> Object {
        self.site.get(&self.at_site(kind, name)).await.unwrap().unwrap()
    }

    pub async fn delete(&self, name: &ObjectRef) {
        self.hub.delete(name).await.unwrap();
        until(&self.hub, name, |found| found.is_none()).await;
    }

    pub async fn site_has(&self, kind: Kind, name: &str) -> bool {
        self.site.get(&self.at_site(kind, name)).await.unwrap().is_some()
    }

    /// Lets the containers of `manifests::gated` start.
    pub async fn open_gate(&self) {
        let gate = manifests::object(
            &kinds::CONFIG_MAP,
            "gate",
            json!({"metadata": {"namespace": self.name}}),
        );
        self.site.apply("test", &gate).await.unwrap();
    }

    /// Fails this generation of the Deployment `web` once a pod of it waits for `reason`. A timeout
    /// could pass before the kubelet has given the reason.
    pub async fn exceed_progress_deadline(&self, generation: i64, reason: &str) {
        let name = self.at_site(kinds::DEPLOYMENT, "web");
        until(&self.site, &name, |found| {
            found.and_then(Object::observed_generation) == Some(generation)
        })
        .await;
        eventually("a pod fails", async || {
            let pods = self.site.list(&kinds::POD, self.name, "").await.unwrap();
            pods.iter().filter(|pod| !pod.is_deleting()).any(|pod| {
                let waiting = pod.text("/status/containerStatuses/0/state/waiting/reason");
                waiting.is_some_and(|waiting| waiting.contains(reason))
            })
        })
        .await;
        // Each generation gets a time of its own, however quickly they follow each other.
        let time = jiff::Timestamp::from_second(generation).unwrap();
        let exceeded = json!({"type": "Progressing", "status": "False", "reason": "ProgressDeadlineExceeded", "lastTransitionTime": time});
        let patch = json!({"status": {"conditions": [exceeded]}});
        self.site.merge_patch_status(&name, &patch).await.unwrap();
    }

    /// Commits to this test's repository, has it fetched, and gives the commit.
    pub async fn commit(&self, files: &[(&str, String)]) -> String {
        let repository = format!("git/{}", self.name);
        let commit = self.origin.commit(&repository, "main", &tree(files)).unwrap();
        let spec = json!({"url": self.origin.url(&repository), "ref": {"branch": "main"}});
        self.source(&kinds::GIT_REPOSITORY, spec, &commit).await;
        commit
    }

    /// Publishes a version of this test's chart, and has the index fetched.
    pub async fn publish(&self, version: &str, files: &[(&str, String)]) {
        let repository = format!("charts/{}", self.name);
        self.origin.publish_chart(&repository, &manifests::chart(version, files)).unwrap();
        self.source(&kinds::HELM_REPOSITORY, json!({"url": self.origin.url(&repository)}), version)
            .await;
    }

    async fn source(&self, kind: &Kind, mut spec: Value, request: &str) {
        spec["interval"] = "1h".into();
        let metadata = json!({"annotations": {"reconcile.fluxcd.io/requestedAt": request}});
        self.apply(manifests::object(kind, self.name, json!({"metadata": metadata, "spec": spec})))
            .await;
    }

    /// Runs farside, kubectl or helm against `cluster`.
    pub fn run(&self, cluster: &str, line: &str) -> Output {
        let (program, arguments) = line.split_once(' ').unwrap();
        self.command(&self.layout.bin().join(program), cluster, arguments)
    }

    /// Runs farside against the hub, and gives what it printed.
    pub fn farside(&self, arguments: &str) -> String {
        succeeded(self.run("hub", &format!("farside {arguments}")))
    }

    /// As `run`, while other tasks go on.
    pub async fn run_async(&self, cluster: &str, line: &str) -> Output {
        let (program, arguments) = line.split_once(' ').unwrap();
        let command = self.prepared(&self.layout.bin().join(program), cluster, arguments);
        tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap()
    }

    /// Starts farside, kubectl or helm, until the result is dropped. Its output goes to `log`.
    pub fn start(&self, cluster: &str, line: &str, log: &Path) -> tokio::process::Child {
        let (program, arguments) = line.split_once(' ').unwrap();
        let log = std::fs::File::create(log).unwrap();
        let mut command = tokio::process::Command::from(self.prepared(
            &self.layout.bin().join(program),
            cluster,
            arguments,
        ));
        command.stdout(log.try_clone().unwrap()).stderr(log).kill_on_drop(true).spawn().unwrap()
    }

    /// A file of this test's own, in the folder that commands run in.
    pub fn file(&self, name: &str) -> PathBuf {
        self.layout.root().join(format!("{}-{name}", self.name))
    }

    /// The id on this machine of a program that a node of `site-1` runs.
    pub fn process(&self, node: &str, program: &str) -> Option<rustix::process::Pid> {
        self.process_at("site-1", node, program)
    }

    pub fn process_at(
        &self,
        site: &str,
        node: &str,
        program: &str,
    ) -> Option<rustix::process::Pid> {
        let inner = std::fs::read_to_string(
            self.layout.logs(&format!("{site}/{node}")).join(format!("{program}.pid")),
        )
        .ok()?;
        let namespace =
            self.layout.inside(site, node).ok()?.join("proc/1/ns/pid").read_link().ok()?;
        std::fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
            let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
            let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"))?;
            let is_it = entry.path().join("ns/pid").read_link().ok()? == namespace
                && ids.split_whitespace().last()? == inner;
            rustix::process::Pid::from_raw(
                entry.file_name().to_str().filter(|_| is_it)?.parse().ok()?,
            )
        })
    }

    /// Runs the real `flux` against the hub.
    pub async fn flux(&self, arguments: &str) -> Output {
        self.command(&pinned(Program::Flux).await, "hub", &format!("{arguments} -n default"))
    }

    fn command(&self, program: &Path, cluster: &str, arguments: &str) -> Output {
        self.prepared(program, cluster, arguments).output().unwrap()
    }

    fn prepared(&self, program: &Path, cluster: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command
            .env_clear()
            .env("HOME", self.layout.root())
            .env("KUBECONFIG", self.layout.kubeconfig(cluster));
        command
            .env("PATH", self.file("bin"))
            .env("FARSIDE_CACHE", Mirrors::from_env().unwrap().cache());
        command.current_dir(self.layout.root()).args(arguments.split_whitespace());
        command
    }
}
