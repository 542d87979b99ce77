//! The model's table and its log, with what Postgres sends under each replica identity.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;

use super::cluster::Document;
use crate::record::{
    Cell, Field, FieldType, Operation, Origin, Position, Provenance, Record, Row, Schema,
    Transaction,
};

pub const EXPRESSION_FILE: &str = r#"
    name = "model"
    source.url = "postgres://localhost/model"
    target.urls = ["http://localhost:9200"]
    [[route]]
    table = "t"
    index = "month-${month}"
    routing = ["tenant"]
    filter = "${shown == 1}"
"#;

const COLUMNS: [&str; 6] = ["id", "month", "tenant", "shown", "large", "revision"];
const ID: usize = 0;
const LARGE: usize = 4;
const REVISION: usize = 5;
const KEYS: u32 = 4;
/// How many values each column has, up to the revision.
const CHOICES: [u32; 5] = [KEYS, 2, 3, 2, 100];

type Values = [u32; 6];
type Table = BTreeMap<u32, Values>;

pub struct Database {
    pub schema: Arc<Schema>,
    /// The columns that an old row has: the key, the key and the tenant, or all.
    identity: Vec<usize>,
    pub has_deferrable_key: bool,
    pub log: Vec<Vec<Record>>,
    /// The table before each transaction, and after the last.
    history: Vec<Table>,
    /// How many transactions other sessions can see.
    pub visible: usize,
}

impl Database {
    pub fn new(random: &mut Rng) -> Self {
        let identity =
            [vec![ID], vec![ID, 2], (0..COLUMNS.len()).collect()][random.usize(0..3)].clone();
        let field = |(number, name): (usize, &str)| Field {
            name: name.into(),
            kind: FieldType::Int32,
            in_identity: identity.contains(&number),
            generated: false,
        };
        let origin = Origin {
            table: Some("t".into()),
            ..Origin::default()
        };
        let schema = Schema::new(
            origin,
            COLUMNS.into_iter().enumerate().map(field).collect(),
            vec![ID],
        );
        let table = (0..random.u32(0..KEYS))
            .map(|id| (id, new_row(id, random)))
            .collect();
        let has_deferrable_key = identity.len() == COLUMNS.len();
        Self {
            schema,
            identity,
            has_deferrable_key,
            log: Vec::new(),
            history: vec![table],
            visible: 0,
        }
    }

    pub fn commit(&mut self, random: &mut Rng) {
        let mut table = self.history[self.log.len()].clone();
        let mut records = Vec::new();
        for _ in 0..random.usize(1..4) {
            let (id, other) = (random.u32(0..KEYS), random.u32(0..KEYS));
            match (table.get(&id).copied(), random.u8(0..30)) {
                (_, 0) => {
                    table.clear();
                    records.push(self.change(
                        Operation::Truncate,
                        self.row(&[0; 6], |_| false),
                        None,
                    ));
                }
                (None, _) => {
                    let row = new_row(id, random);
                    table.insert(id, row);
                    records.push(self.change(Operation::Create, self.row(&row, |_| true), None));
                }
                (Some(old), 1..5) => {
                    table.remove(&id);
                    records.push(self.change(
                        Operation::Delete,
                        self.row(&old, |it| self.identity.contains(&it)),
                        None,
                    ));
                }
                (Some(old), 5..10)
                    if id != other && (self.has_deferrable_key || !table.contains_key(&other)) =>
                {
                    let displaced = table.remove(&other);
                    table.remove(&id);
                    for (old, id) in [(old, other)]
                        .into_iter()
                        .chain(displaced.map(|row| (row, id)))
                    {
                        records.push(self.update(&mut table, old, ID, id));
                    }
                }
                (Some(old), _) => {
                    let column = random.usize(1..REVISION);
                    records.push(self.update(
                        &mut table,
                        old,
                        column,
                        random.u32(0..CHOICES[column]),
                    ));
                }
            }
        }
        self.log.push(records);
        self.history.push(table);
    }

    fn update(&self, table: &mut Table, old: Values, column: usize, value: u32) -> Record {
        let mut new = old;
        (new[column], new[REVISION]) = (value, old[REVISION] + 1);
        table.insert(new[ID], new);
        let is_full = self.identity.len() == COLUMNS.len();
        let sends_old = is_full || self.identity.iter().any(|it| old[*it] != new[*it]);
        let old_row = sends_old.then(|| self.row(&old, |it| self.identity.contains(&it)));
        self.change(
            Operation::Update,
            self.row(&new, |it| it != LARGE || column == LARGE || is_full),
            old_row,
        )
    }

    fn change(&self, operation: Operation, value: Row, old: Option<Row>) -> Record {
        let transaction = Transaction {
            xid: 0,
            commit: Position(self.log.len() as u64),
            committed_at: Default::default(),
        };
        let provenance = Provenance::Stream {
            operation,
            transaction: transaction.into(),
            ordinal: 0,
        };
        Record {
            schema: self.schema.clone(),
            provenance,
            value,
            old,
        }
    }

    fn row(&self, values: &Values, is_sent: impl Fn(usize) -> bool) -> Row {
        let texts = values.map(|value| value.to_string());
        Row::from_cells((0..texts.len()).map(|it| {
            if is_sent(it) {
                Cell::Text(texts[it].as_bytes())
            } else {
                Cell::Unknown
            }
        }))
    }

    pub fn reveal_commits(&mut self) {
        self.visible = self.log.len();
    }

    pub fn visible_rows(&self) -> Vec<Record> {
        let record = |values| {
            let value = self.row(values, |_| true);
            Record {
                schema: self.schema.clone(),
                provenance: Provenance::Copy { place: None },
                value,
                old: None,
            }
        };
        self.history[self.visible].values().map(record).collect()
    }

    pub fn reread(&self, key_of: &Row) -> Option<Record> {
        self.visible_rows()
            .into_iter()
            .find(|row| row.value.cell(ID) == key_of.cell(ID))
    }

    pub fn expected_documents(&self) -> Vec<Document> {
        let document = |[id, month, tenant, shown, large, revision]: &Values| Document {
            index: format!("month-{month}"),
            id: id.to_string(),
            routing: tenant.to_string(),
            source: format!(
                r#"{{"id":{id},"month":{month},"tenant":{tenant},"shown":{shown},"large":{large},"revision":{revision}}}"#
            ),
        };
        let mut documents: Vec<_> = self.history[self.log.len()]
            .values()
            .filter(|row| row[3] == 1)
            .map(document)
            .collect();
        documents.sort();
        documents
    }
}

fn new_row(id: u32, random: &mut Rng) -> Values {
    [
        id,
        random.u32(0..CHOICES[1]),
        random.u32(0..CHOICES[2]),
        u32::from(random.u8(0..5) > 0),
        random.u32(0..CHOICES[LARGE]),
        0,
    ]
}
