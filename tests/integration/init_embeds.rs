//! The embeds that `walroute init` offers.

use serde_json::{Value, json};

use crate::support::*;

/// The file for one table, with every embed uncommented.
fn offers_taken(test: &Fixture, table: &str) -> String {
    let arguments = ["init", "--table", table, "--target", &test.cluster.url];
    let command = test.walroute(&arguments);
    let command = command.env("DATABASE_URL", test.database_url());
    let text = command.run().succeeds().stdout;
    let (route, offers) = text.split_once("Uncomment any of these:\n").expect(&text);
    let offers = offers.lines().map(|line| format!("{}\n", &line[1..]));
    format!("{route}\nindex = '$TEST'\n{}", String::from_iter(offers))
}

fn documents(test: &Fixture, text: &str) -> Value {
    let file = test.write("printed.toml", text);
    let command = test.walroute(&["run", &file, "--until-caught-up"]);
    (command.env("DATABASE_URL", test.database_url()).run()).succeeds();
    test.visible_sources("$TEST")
}

#[test]
fn rows_above_below_and_past_a_junction_are_offered_without_their_secrets() {
    let test = Fixture::new();
    test.sql(
        r#"create schema "odd.one";
        create table users (id int primary key, password_hash text);
        create table "odd.one".shelf (room int, "the ""row""" int, primary key (room, "the ""row"""));
        create table book (id int primary key, author int references users, editor_id int references users,
            room int, line int, foreign key (line, room) references "odd.one".shelf ("the ""row""", room));
        create table review (id int primary key, book_id int references book, user_id int references users, stars int);
        create table tag (id int primary key);
        create table book_tag (book_id int references book, tag_id int references tag, at timestamptz,
            primary key (book_id, tag_id));
        insert into users values (1, 'hash'), (2, 'hash');
        insert into "odd.one".shelf values (3, 4), (4, 3);
        insert into book values (1, 1, 2, 3, 4);
        insert into review values (5, 1, 2, 4);
        insert into tag values (6), (7);
        insert into book_tag values (1, 7)"#,
    );
    let expected = json!({"1": {
        "id": 1, "author": 1, "editor_id": 2, "room": 3, "line": 4,
        "users": {"id": 1}, "editor": {"id": 2}, "shelf": {"room": 3, "the \"row\"": 4},
        "review": [{"id": 5, "book_id": 1, "user_id": 2, "stars": 4}],
        "tag": [{"id": 7}],
    }});
    assert_eq!(documents(&test, &offers_taken(&test, "book")), expected);
}

#[test]
fn a_table_that_is_linked_to_itself_is_offered_in_each_direction() {
    let test = Fixture::new();
    test.sql(
        "create table person (id int primary key, boss_id int references person);
         create table follows (fan_id int references person, idol_id int references person);
         insert into person values (1, null), (2, 1), (3, 2);
         insert into follows values (2, 1), (3, 2)",
    );
    let text = offers_taken(&test, "person");
    let mending = r#"ALTER TABLE "public"."follows" REPLICA IDENTITY FULL"#;
    assert!(text.contains(mending), "{text}");
    test.sql(mending);
    let (first, third) = (
        json!({"id": 1, "boss_id": null}),
        json!({"id": 3, "boss_id": 2}),
    );
    assert_eq!(
        documents(&test, &text)["2"],
        json!({"id": 2, "boss_id": 1, "boss": first, "person_by_boss": [third], "idol": [first], "fan": [third]})
    );
}
