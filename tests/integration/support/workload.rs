//! A few tables and seeded changes to them that need every rule of a mirror.
//!
//! `events` goes to monthly indices with routing, under the default replica identity and with a
//! TOAST column, so its changes need locating and re-reading. `notes` is the plain case.
//! `folders` embed their `sheets`, whose old links need a search, and `notes` by way of both
//! a sheet and the junction `pins`.

use super::Fixture;

const ROWS: u32 = 240;
const FOLDERS: u32 = 60;

const TABLES: &str = "
    create table events (
        id int primary key, tenant text, happened_at timestamptz, round int, amount numeric, body text
    );
    alter table events alter body set storage external;
    create table notes (id int primary key, round int, title text);
    create table folders (id int primary key, round int);
    create table sheets (id int primary key, folder_id int, note_id int, round int);
    create table pins (folder_id int, note_id int, primary key (folder_id, note_id));

    create function sample_event(id int, round int) returns setof events language sql as $$
        select id, 'tenant' || id % 5, timestamptz '2026-01-20Z' + id % 20 * interval '1 day 0.25 s',
               round, id * 1.25, repeat(md5(id || '/' || round), case id % 3 when 0 then 100 else 1 end)
    $$;
    create function sample_note(id int, round int) returns setof notes language sql as $$
        select id, round, 'note ' || id
    $$;
    create function lot(id int, round int) returns int language sql as $$
        select (hashint4extended(id, round) & 65535)::int % 12
    $$";

pub struct Workload<'a>(&'a Fixture);

impl<'a> Workload<'a> {
    pub const ROUTES: &'static str = r#"
        [[route]]
        table = "events"
        index = "$TEST-events-${YYYY()}-${MM()}"
        time_basis = "${record:value('/happened_at')}"
        routing = ["tenant"]
        settings = { number_of_shards = 2 }

        [[route]]
        table = "notes"
        index = "$TEST-notes"

        [[route]]
        table = "folders"
        index = "$TEST-folders"
        embed.sheets = { on = { folder_id = "id" }, embed.note = { table = "notes", on = { id = "note_id" } } }
        embed.pinned = { table = "notes", through = { table = "pins", on = { folder_id = "id" } }, on = { id = "note_id" }, pluck = "round" }
    "#;

    /// The documents of `$TEST-*`.
    pub const EXPECTED: &'static str = "
        select '$TEST-events-' || to_char(happened_at, 'YYYY-MM') as _index,
               id as _id, tenant as _routing, to_jsonb(events) as _source from events
        union all
        select '$TEST-notes', id, null, to_jsonb(notes) from notes
        union all
        select '$TEST-folders', id, null, to_jsonb(folders) || jsonb_build_object(
            'sheets', array(select to_jsonb(sheets) || jsonb_build_object('note', (select to_jsonb(notes) from notes where id = note_id))
                            from sheets where folder_id = folders.id order by id),
            'pinned', array(select round from pins join notes on id = note_id where folder_id = folders.id order by id))
        from folders";

    /// Creates and fills the tables.
    pub fn create(test: &'a Fixture) -> Self {
        test.sql(TABLES);
        test.sql(&insert(0, "true"));
        Self(test)
    }

    /// The tables that [`Self::create`] made earlier.
    pub fn of(test: &'a Fixture) -> Self {
        Self(test)
    }

    /// Changes about half of the rows, picked by `round`, in every way. The others are left as they
    /// are, so that a write that was lost earlier is not covered up.
    pub fn change(&self, round: u32) {
        let lot = format!("lot(id, {round})");
        let other_month = "case when happened_at < '2026-02-01Z' then '2026-02-14Z'::timestamptz
                           else '2026-01-14Z' end";
        let transactions = [
            format!(
                "update events set round = {round}, amount = amount + 0.01 where {lot} in (0, 1);
                 update notes set round = {round} where {lot} in (0, 1, 2)"
            ),
            format!(
                "update events set round = {round}, happened_at = {other_month} where {lot} in (1, 2);
                 update events set tenant = 'tenant' || (abs(id) + {round}) % 7 where {lot} in (2, 3)"
            ),
            format!("delete from events where {lot} = 4; delete from notes where {lot} = 4"),
            format!(
                "update events set id = -id where {lot} = 5 and -id not in (select id from events);
                 update notes set id = -id where {lot} = 5 and -id not in (select id from notes)"
            ),
            // Few of each, so that most folders have one cause at most to be built.
            format!(
                "update sheets set round = {round} where lot(-id, {round}) = 0;
                 update sheets set folder_id = 1 + (id + {round}) % {FOLDERS} where lot(-id, {round}) = 1;
                 delete from sheets where lot(-id, {round}) = 2;
                 delete from pins where lot(note_id + {ROWS}, {round}) = 0;
                 update folders set round = {round} where {lot} = 8; delete from folders where {lot} = 9"
            ),
            insert(round, &format!("{lot} in (5, 6, 7)")),
        ];
        for transaction in transactions {
            self.0.sql(&transaction);
        }
    }

    /// Empties all tables but `folders`, and brings a quarter of the ids back in the same transaction.
    pub fn truncate(&self, round: u32) {
        let refill = insert(round, &format!("lot(id, {round}) < 3"));
        self.0
            .sql(&format!("truncate events, notes, sheets, pins; {refill}"));
    }

    /// Every row has exactly one document, equal to it, and nothing was given up on.
    #[track_caller]
    pub fn assert_mirrored(&self) {
        self.0.assert_documents("$TEST-*", Self::EXPECTED);
        self.0.assert_no_dead_letters();
    }
}

fn insert(round: u32, condition: &str) -> String {
    let ids = format!("(select id from generate_series(1, {ROWS}) id where {condition}) ids");
    format!(
        "insert into events select e.* from {ids}, sample_event(ids.id, {round}) e on conflict do nothing;
         insert into notes select n.* from {ids}, sample_note(ids.id, {round}) n on conflict do nothing;
         insert into folders select id, {round} from {ids} where id <= {FOLDERS} on conflict do nothing;
         insert into sheets select id, 1 + id * 7 % {FOLDERS}, case id % 4 when 0 then id end, {round}
         from {ids} where id <= 2 * {FOLDERS} on conflict do nothing;
         insert into pins select 1 + id / 7 % {FOLDERS}, id from {ids} where id % 7 = 0 on conflict do nothing"
    )
}
