//! Documents that embed related rows. One SQL query says what they should be, and tables have the
//! default replica identity unless a test sets another.

mod commands;
mod freshness;
mod keys;
mod mishaps;
mod shapes;
mod tables;

use serde_json::Value;

use crate::support::{Fixture, Process};

/// Order `n` has the items `3n - 2` to `3n`, and two tags. Orders 11 and 12 have neither.
const SHOP: &str = "
    create table country (id int primary key, name text);
    create table customer (id int primary key, name text, country_id int references country on delete set null);
    create table product (id int primary key, name text, stock int default 0);
    create table tag (id int primary key, name text);
    create table orders (
        id int primary key, status text, customer_id int references customer on delete cascade on update cascade
    );
    create table item (
        id int primary key, order_id int references orders on delete cascade on update cascade,
        product_id int references product on delete cascade, price numeric(8, 2), picked int default 0
    );
    create table order_tag (
        order_id int references orders on delete cascade on update cascade,
        tag_id int references tag on delete cascade, primary key (order_id, tag_id)
    );
    create index on customer (country_id); create index on orders (customer_id);
    create index on item (order_id); create index on item (product_id); create index on order_tag (tag_id);

    insert into country select id, 'country ' || id from generate_series(1, 3) id;
    insert into customer select id, 'customer ' || id, 1 + id % 3 from generate_series(1, 6) id;
    insert into product select id, 'product ' || id from generate_series(1, 7) id;
    insert into tag select id, 'tag ' || id from generate_series(1, 4) id;
    insert into orders select id, 'new', 1 + id % 6 from generate_series(1, 12) id;
    insert into item select id, (id + 2) / 3, 1 + id % 7, id * 7 % 11 + 0.25 from generate_series(1, 30) id;
    insert into order_tag select id, first + id % 2 from generate_series(1, 10) id, unnest('{1,3}'::int[]) first";

/// Lines that are added go to the route.
const ORDERS: &str = "
    [[route]]
    table = 'orders'
    index = '$TEST-orders'
    embed.customer = { include = ['name'], embed.country = { pluck = 'name' } }
    embed.items = { table = 'item', include = ['price'], embed.product = { pluck = 'name' } }
    embed.tags = { table = 'tag', through = 'order_tag', pluck = 'name' }
";

const WHOLE_ORDERS: &str = "
    select orders.*,
        (select jsonb_build_object('name', name, 'country', (select name from country where id = country_id))
         from customer where id = customer_id) as customer,
        array(select jsonb_build_object('price', price, 'product', (select name from product where id = product_id))
              from item where order_id = orders.id order by id) as items,
        array(select name from order_tag join tag on id = tag_id where order_id = orders.id order by id) as tags
    from orders";

fn shop() -> Fixture {
    let test = Fixture::new();
    test.sql(SHOP);
    test
}

/// Each row of the query is a document, under its column `id`.
fn documents(query: &str) -> String {
    format!("select id as _id, to_jsonb(document) as _source from ({query}) document")
}

/// A running pipeline, and the query for all of its documents.
struct Mirror<'a> {
    test: &'a Fixture,
    walroute: Process,
    expected: String,
}

impl<'a> Mirror<'a> {
    /// Checks the first copy.
    #[track_caller]
    fn start(test: &'a Fixture, routes: &str, expected: &str) -> Self {
        Self::of_file(test, &test.file(routes).write(), expected)
    }

    #[track_caller]
    fn of_file(test: &'a Fixture, file: &str, expected: &str) -> Self {
        let mut mirror = Self {
            test,
            walroute: test.stream(file),
            expected: expected.to_owned(),
        };
        mirror.check();
        mirror
    }

    /// Once the changes are confirmed, the documents are right at the first look.
    #[track_caller]
    fn check(&mut self) {
        self.test.wait_until_confirmed(&mut self.walroute);
        self.test.assert_documents("$TEST-*", &self.expected);
        self.test.assert_no_dead_letters();
    }

    /// Checks after each transaction. Its statements should reach different roots, or the build
    /// that one causes would cover for another's.
    #[track_caller]
    fn follows(&mut self, transactions: &[&str]) {
        for sql in transactions {
            self.commit(sql);
            self.check();
        }
    }

    /// For changes that send no rows, of which no position tells.
    #[track_caller]
    fn notices(&mut self, transactions: &[&str]) {
        for sql in transactions {
            self.commit(sql);
            self.test.wait_for_documents("$TEST-*", &self.expected);
        }
        self.check();
    }

    #[track_caller]
    fn commit(&self, sql: &str) {
        eprintln!("change: {sql}");
        let digest = format!(
            "select coalesce(sum(hashtext(expected::text)), 0) from ({}) expected",
            self.expected
        );
        let before = self.test.value(&digest);
        self.test.sql(sql);
        assert_ne!(self.test.value(&digest), before, "no document changes");
    }
}

/// What `check` finds of one severity, each with its `message` and `fix`.
#[track_caller]
fn findings(test: &Fixture, file: &str, severity: &str) -> Vec<Value> {
    let outcome = test.walroute(&["check", file, "--json"]).run();
    let Some(report) = outcome.json_lines().pop() else {
        panic!("no report: {outcome:?}");
    };
    assert_eq!(outcome.status == 0, report["problems"] == 0, "{outcome:?}");
    let checks = report["checks"].as_array().unwrap().iter();
    let findings = checks.flat_map(|check| check["findings"].as_array().unwrap());
    let chosen = findings.filter(|it| it["severity"] == severity);
    chosen.cloned().collect()
}

/// The statements between backticks in the findings' fixes that hold `words`.
fn offered_sql(findings: &[Value], words: &str) -> Vec<String> {
    let fixes = findings.iter().filter_map(|it| it["fix"].as_str());
    let quoted = fixes.flat_map(|fix| fix.split('`').skip(1).step_by(2));
    Vec::from_iter(quoted.filter(|sql| sql.contains(words)).map(str::to_owned))
}

/// Both `check` and `run` refuse the file. Returns the problems.
#[track_caller]
fn refusal(test: &Fixture, file: &str, words: &[&str]) -> Vec<Value> {
    let problems = findings(test, file, "problem");
    // Not the excerpt, which only repeats the file.
    let describe = |it: &Value| format!("{} {}\n", it["message"], it["fix"]);
    let report = String::from_iter(problems.iter().map(describe));
    let run = test.walroute(&["run", file, "--until-caught-up"]).run();
    assert_ne!(run.status, 0, "{run:?}");
    for word in words {
        assert!(report.contains(word), "no `{word}` in {report}");
        assert!(run.stderr.contains(word), "no `{word}` in {run:?}");
    }
    problems
}
