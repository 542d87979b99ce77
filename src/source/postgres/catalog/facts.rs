//! The settings, privileges and relationships that `check`, `init` and `status` report.

use serde::Deserialize;

use super::Catalog;
use crate::error::Result;
use crate::record::Origin;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Facts {
    pub role: String,
    pub database: String,
    pub is_standby: bool,
    pub wal_level: String,
    /// From Postgres 19 on, a logical slot raises a `wal_level` of `replica` by itself.
    pub can_decode: bool,
    pub max_slots: u32,
    pub free_slots: u32,
    /// In bytes. Without it, a stopped pipeline's slot can fill the server's disk.
    pub max_slot_wal_keep_size: Option<u64>,
    /// A superuser, or a role with `REPLICATION` or in `rds_replication`.
    pub can_replicate: bool,
    /// The server is Amazon's, where `GRANT rds_replication` takes the place of `REPLICATION`.
    pub is_rds: bool,
    /// `CREATE` on the database, which creating a publication needs.
    pub can_create: bool,
    pub synchronous_standby_names: String,
    pub application_name: String,
}

/// A foreign key of one column.
#[derive(Clone, Debug)]
pub struct ForeignKey {
    pub table: Origin,
    pub column: String,
    pub not_null: bool,
    pub parent: Origin,
    pub parent_column: String,
}

const FACTS: &str = "
SELECT json_build_object(
    'role', current_user,
    'database', current_database(),
    'is_standby', pg_is_in_recovery(),
    'wal_level', current_setting('wal_level'),
    'can_decode', current_setting('wal_level') = 'logical'
        OR current_setting('wal_level') = 'replica' AND current_setting('server_version_num')::int >= 190000,
    'max_slots', slots,
    'free_slots', greatest(slots - (SELECT count(*) FROM pg_replication_slots), 0),
    'max_slot_wal_keep_size', nullif(pg_size_bytes(current_setting('max_slot_wal_keep_size')), -1),
    'can_replicate', rolsuper OR rolreplication OR coalesce(pg_has_role(rds, 'MEMBER'), false),
    'is_rds', rds IS NOT NULL,
    'can_create', has_database_privilege(current_database(), 'CREATE'),
    'application_name', current_setting('application_name'),
    'synchronous_standby_names', current_setting('synchronous_standby_names')
)::text
FROM pg_roles, (SELECT current_setting('max_replication_slots')::int,
                       to_regrole('rds_replication')::oid) server(slots, rds)
WHERE rolname = current_user";

const FOREIGN_KEYS: &str = "
SELECT json_build_array(cn.nspname, c.relname, ca.attname, ca.attnotnull,
                        pn.nspname, p.relname, pa.attname)::text
FROM pg_constraint k
JOIN pg_class c ON c.oid = k.conrelid
JOIN pg_namespace cn ON cn.oid = c.relnamespace
JOIN pg_attribute ca ON ca.attrelid = c.oid AND ca.attnum = k.conkey[1]
JOIN pg_class p ON p.oid = k.confrelid
JOIN pg_namespace pn ON pn.oid = p.relnamespace
JOIN pg_attribute pa ON pa.attrelid = p.oid AND pa.attnum = k.confkey[1]
WHERE k.contype = 'f' AND cardinality(k.conkey) = 1 AND k.conparentid = 0
ORDER BY cn.nspname, c.relname, ca.attnum, k.conname";

impl Catalog {
    pub async fn facts(&self) -> Result<Facts> {
        self.ask_one("read the server's settings", FACTS, &[]).await
    }

    pub async fn foreign_keys(&self) -> Result<Vec<ForeignKey>> {
        let keys = self.ask("list the foreign keys", FOREIGN_KEYS, &[]).await?;
        let key =
            |(schema, table, column, not_null, parent_schema, parent, parent_column)| ForeignKey {
                table: self.origin(schema, table),
                column,
                not_null,
                parent: self.origin(parent_schema, parent),
                parent_column,
            };
        Ok(keys.into_iter().map(key).collect())
    }
}
