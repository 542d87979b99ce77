//! Servers of a test's own, to configure and restart. `scripts/servers` does the work.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use url::Url;

use super::database::ServerAccess;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/servers");

fn script(arguments: &[&str]) -> String {
    let output = Command::new(SCRIPT).args(arguments).output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "servers {arguments:?}: {errors}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// `psql`, `pgbench`, `pg_basebackup` and the like.
pub fn postgres_tool(name: &str) -> Command {
    static TOOLS: LazyLock<PathBuf> = LazyLock::new(|| script(&["tools"]).into());
    Command::new(TOOLS.join(name))
}

struct ServerFolder {
    path: String,
    /// Removes the servers when its input closes, so also when the tests are killed.
    janitor: Child,
}

impl ServerFolder {
    fn create(arguments: &[&str]) -> Self {
        let path = script(arguments);
        let janitor = Command::new("sh")
            .args(["-c", r#"read -r _; exec "$0" remove "$1""#, SCRIPT, &path])
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();
        Self { path, janitor }
    }

    fn run(&self, command: &str) -> String {
        script(&[command, &self.path])
    }
}

impl Drop for ServerFolder {
    fn drop(&mut self) {
        // Waiting closes its input.
        let _ = self.janitor.wait();
    }
}

/// Starts in a fraction of a second. Pass it to `Fixture::on`.
pub struct PrivatePostgres {
    /// As the superuser `postgres`, over TCP.
    pub url: Url,
    folder: ServerFolder,
}

impl PrivatePostgres {
    /// Not yet started, so that it can be given files and rules.
    pub fn create() -> Self {
        let folder = ServerFolder::create(&["create", "postgres"]);
        let url = folder.run("url").parse().unwrap();
        Self { url, folder }
    }

    /// Running, with these lines added to `postgresql.conf`.
    pub fn with_settings(settings: &str) -> Self {
        let server = Self::create();
        server.add_settings(settings);
        server.start();
        server
    }

    pub fn socket_folder(&self) -> &str {
        &self.folder.path
    }

    pub fn data_folder(&self) -> PathBuf {
        PathBuf::from(&self.folder.path).join("data")
    }

    /// Writes into the data folder, such as `server.key`, for the next start.
    pub fn write(&self, file: &str, contents: &str) {
        let path = self.data_folder().join(file);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(0o600)).unwrap();
    }

    /// For the next start.
    pub fn add_settings(&self, settings: &str) {
        let earlier = fs::read_to_string(self.data_folder().join("postgresql.conf")).unwrap();
        self.write("postgresql.conf", &format!("{earlier}{settings}\n"));
    }

    /// Replaces `pg_hba.conf` for the next start. The test's own sessions use the unix socket, and
    /// are always let in.
    pub fn set_access_rules(&self, rules: &str) {
        let own_sessions = "local all postgres scram-sha-256";
        self.write("pg_hba.conf", &format!("{own_sessions}\n{rules}\n"));
    }

    pub fn start(&self) {
        self.folder.run("start");
    }

    /// A fast shutdown, which waits for replication clients to confirm what they were sent.
    pub fn stop(&self) {
        self.folder.run("stop");
    }

    /// An immediate shutdown: the next start recovers from the WAL, and slots may move back.
    pub fn crash(&self) {
        self.folder.run("crash");
    }

    pub(super) fn access(&self) -> ServerAccess {
        let mut config = tokio_postgres::Config::new();
        config
            .host_path(self.socket_folder())
            .port(self.url.port().unwrap())
            .user(self.url.username())
            .password(self.url.password().unwrap());
        let url = self.url.clone();
        ServerAccess { url, config }
    }
}

pub struct PrivateOpenSearch {
    /// One for each node.
    pub urls: Vec<String>,
    folder: ServerFolder,
}

impl PrivateOpenSearch {
    /// Costs ten seconds or more for each node: prefer [`Self::borrow`].
    pub fn with_nodes(nodes: usize) -> Self {
        Self::start(ServerFolder::create(&[
            "create",
            "opensearch",
            &nodes.to_string(),
        ]))
    }

    /// One node, with these lines added to `opensearch.yml`.
    pub fn with_settings(settings: &str) -> Self {
        let folder = ServerFolder::create(&["create", "opensearch"]);
        let path = format!("{}/node1/config/opensearch.yml", folder.path);
        fs::write(&path, fs::read_to_string(&path).unwrap() + settings).unwrap();
        Self::start(folder)
    }

    fn start(folder: ServerFolder) -> Self {
        folder.run("start");
        let urls = folder.run("url").split(',').map(str::to_owned).collect();
        Self { urls, folder }
    }

    /// One running node, which the tests that restart it or change its settings use in turn.
    pub fn borrow() -> MutexGuard<'static, Self> {
        static NODE: LazyLock<Mutex<PrivateOpenSearch>> =
            LazyLock::new(|| Mutex::new(PrivateOpenSearch::with_nodes(1)));
        let server = NODE.lock().unwrap_or_else(PoisonError::into_inner);
        // A test that failed may have left it down.
        server.start_node(0);
        server
    }

    pub fn start_node(&self, node: usize) {
        self.run_on_node("start", node);
    }

    /// `kill -9`.
    pub fn crash_node(&self, node: usize) {
        self.run_on_node("crash", node);
    }

    fn run_on_node(&self, command: &str, node: usize) {
        script(&[command, &format!("{}/node{}", self.folder.path, node + 1)]);
    }
}
