//! A test's own database, and sessions on it.

use std::sync::{Arc, Mutex};

use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};
use url::Url;

use super::wait::{DEADLINE, RUNTIME};
use super::{NAME_PLACEHOLDER, block_on};

/// Values as Postgres prints them.
pub type Rows = Vec<Vec<Option<String>>>;

/// One connection, in UTC and ISO style whatever the database's own settings are.
pub struct Session {
    client: Client,
    test_name: String,
}

impl Session {
    fn connect(config: &Config, test_name: &str) -> Result<Self, String> {
        let mut config = config.clone();
        config.options(format!(
            "-c timezone=UTC -c datestyle=ISO -c statement_timeout={}s",
            DEADLINE.as_secs()
        ));
        let (client, connection) = block_on(config.connect(NoTls)).map_err(describe)?;
        RUNTIME.spawn(connection);
        let test_name = test_name.to_owned();
        Ok(Self { client, test_name })
    }

    /// Several statements form one transaction, unless they hold `begin` or `commit`.
    pub fn try_sql(&self, sql: &str) -> Result<Rows, String> {
        let sql = sql.replace(NAME_PLACEHOLDER, &self.test_name);
        let messages = block_on(self.client.simple_query(&sql)).map_err(describe)?;
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                let values = (0..row.len()).map(|column| row.get(column).map(str::to_owned));
                Some(values.collect())
            }
            _ => None,
        });
        Ok(rows.collect())
    }

    #[track_caller]
    pub fn sql(&self, sql: &str) -> Rows {
        match self.try_sql(sql) {
            Ok(rows) => rows,
            Err(error) => panic!("{error}\nin: {sql}"),
        }
    }

    /// The query's only value, as text.
    #[track_caller]
    pub fn value(&self, sql: &str) -> String {
        match &self.sql(sql).concat()[..] {
            [Some(value)] => value.clone(),
            values => panic!("expected one value, got {values:?}\nfrom: {sql}"),
        }
    }
}

fn describe(error: tokio_postgres::Error) -> String {
    let from_server = error.as_db_error().map(ToString::to_string);
    from_server.unwrap_or_else(|| format!("{error:?}"))
}

/// How to reach a server as a superuser.
#[derive(Clone)]
pub(super) struct ServerAccess {
    /// For walroute.
    pub url: Url,
    /// For the test, which the server's rules for TCP must not lock out.
    pub config: Config,
}

/// Dropped with its slots, and with the roles that are named after it.
pub(super) struct Database {
    server: ServerAccess,
    name: String,
    session: Mutex<Option<Arc<Session>>>,
}

impl Database {
    pub fn create(server: ServerAccess, name: &str, options: &str) -> Self {
        let session = Session::connect(&server.config, name).expect("Postgres is not reachable");
        session.sql(&format!("create database $TEST {options}"));
        Self {
            server,
            name: name.to_owned(),
            session: Mutex::default(),
        }
    }

    pub fn url(&self) -> String {
        let mut url = self.server.url.clone();
        url.set_path(&self.name);
        url.into()
    }

    pub fn connect(&self) -> Session {
        Session::connect(self.server.config.clone().dbname(&self.name), &self.name).unwrap()
    }

    /// The lasting session, opened again after a restart of the server.
    pub fn session(&self) -> Arc<Session> {
        let mut session = self.session.lock().unwrap();
        session.take_if(|session| session.client.is_closed());
        Arc::clone(session.get_or_insert_with(|| Arc::new(self.connect())))
    }

    fn remove(&self) -> Result<(), String> {
        let session = Session::connect(&self.server.config, &self.name)?;
        // Dropping a database drops its slots, but only those that nobody reads.
        session.try_sql(
            "select pg_terminate_backend(active_pid, 10000)
             from pg_replication_slots where database = '$TEST' and active",
        )?;
        session.try_sql("drop database if exists $TEST with (force)")?;
        let roles = "select quote_ident(rolname) from pg_roles where rolname like '%$TEST%'";
        for role in session.try_sql(roles)?.concat().into_iter().flatten() {
            session.try_sql(&format!("drop role {role}"))?;
        }
        Ok(())
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        if let Err(error) = self.remove() {
            eprintln!("database {} is left behind: {error}", self.name);
        }
    }
}
