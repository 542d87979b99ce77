//! What a test before the start has found: `check` prints it, and `run` stops at a problem.

use crate::{Error, Result};

#[derive(Clone, Debug)]
pub struct Finding {
    pub topic: Topic,
    pub severity: Severity,
    pub error: Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Warning,
    Problem,
}

/// The tests, in the order in which they are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    File,
    Database,
    Privileges,
    RowSecurity,
    WalLevel,
    Slots,
    RetainedWal,
    Tables,
    Identity,
    Columns,
    IndexNames,
    Publication,
    Replication,
    Cluster,
    Permissions,
    Indices,
    State,
}

impl Topic {
    pub const ALL: [(Self, &'static str); 17] = [
        (Self::File, "expression file"),
        (Self::Database, "database connection"),
        (Self::Privileges, "database privileges"),
        (Self::RowSecurity, "row-level security"),
        (Self::WalLevel, "wal_level"),
        (Self::Slots, "free slots"),
        (Self::RetainedWal, "cap on retained WAL"),
        (Self::Tables, "tables"),
        (Self::Identity, "keys and replica identity"),
        (Self::Columns, "expressions and columns"),
        (Self::IndexNames, "index names"),
        (Self::Publication, "publication"),
        (Self::Replication, "replication connection"),
        (Self::Cluster, "cluster connection"),
        (Self::Permissions, "cluster permissions"),
        (Self::Indices, "indices and mappings"),
        (Self::State, "pipeline state"),
    ];

    pub fn problem(self, error: Error) -> Finding {
        Finding {
            topic: self,
            severity: Severity::Problem,
            error,
        }
    }

    pub fn warning(self, error: Error) -> Finding {
        Finding {
            severity: Severity::Warning,
            ..self.problem(error)
        }
    }
}

impl Finding {
    pub fn is_problem(&self) -> bool {
        self.severity == Severity::Problem
    }

    /// Fails with every problem at once, so that they can be mended in one go.
    pub fn refuse_problems(findings: &[Self]) -> Result<()> {
        let problems = findings.iter().filter(|finding| finding.is_problem());
        Error::all(problems.map(|finding| finding.error.clone())).map_or(Ok(()), Err)
    }

    pub fn log_warnings(findings: &[Self]) {
        for Self { error, .. } in findings.iter().filter(|finding| !finding.is_problem()) {
            tracing::warn!(help = error.help(), "{}", error.message());
        }
    }
}
