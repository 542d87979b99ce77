//! The ways in which tables are linked, each through inserts, updates, new links and deletes.

use super::{Mirror, ORDERS, WHOLE_ORDERS, documents, shop};
use crate::support::Fixture;

#[test]
fn every_level_follows_inserts_updates_new_links_and_cascading_deletes() {
    let test = shop();
    Mirror::start(&test, ORDERS, &documents(WHOLE_ORDERS)).follows(&[
        "insert into orders values (13, 'new', 1); insert into item values (31, 13, 1, 1), (32, 11, 2, 2);
         insert into order_tag values (12, 1); update item set price = 99 where id = 1;
         update item set order_id = 3 where id = 4; update item set product_id = 1 where id = 10;
         update item set id = 50 where id = 13; delete from item where id = 16;
         update order_tag set order_id = 8 where order_id = 7 and tag_id = 2;
         delete from order_tag where order_id = 9; update orders set id = 20 where id = 10",
        "update country set name = 'renamed' where id = 1; update customer set country_id = 3 where id = 1",
        "update product set name = 'renamed' where id = 3",
        "update tag set name = 'renamed' where id = 2",
        "update orders set customer_id = null where id = 1; update item set order_id = null where id = 5;
         update item set product_id = null where id = 7; update customer set country_id = null where id = 5",
        "update orders set customer_id = 1 where id = 1; update item set order_id = 12 where id = 5;
         update item set product_id = 2 where id = 7; update customer set country_id = 1 where id = 5",
        "delete from product where id = 2",
        "delete from country where id = 1; delete from customer where id = 2",
        "delete from tag where id = 3",
    ]);
}

#[test]
fn one_table_serves_several_links_several_routes_and_a_route_of_its_own() {
    let test = Fixture::new();
    test.sql(
        "create table airport (id int primary key, name text);
         create table flight (id int primary key, origin int references airport, destination int references airport);
         insert into airport select id, 'airport ' || id from generate_series(1, 8) id;
         insert into flight values (1, 1, 2), (2, 2, 1), (3, 3, 3), (4, 4, 5), (5, 6, null)",
    );
    let routes = "
        [[route]]
        table = 'flight'
        index = '$TEST-flights'
        embed.from = { table = 'airport', on = 'origin' }
        embed.to = { table = 'airport', on = 'destination', pluck = 'name' }

        [[route]]
        table = 'airport'
        index = '$TEST-airports'
        embed.departures = { table = 'flight', on = 'origin', pluck = 'id' }
        embed.arrivals = { table = 'flight', on = 'destination', aggregate = 'count' }
        embed.reaches = { table = 'airport', through = { table = 'flight', on = 'origin' }, on = 'destination', pluck = 'name' }

        [[route]]
        name = 'plain'
        table = 'airport'
        index = '$TEST-plain'";
    let expected = "
        select '$TEST-flights' as _index, id as _id, to_jsonb(flight) || jsonb_build_object(
            'from', (select to_jsonb(airport) from airport where id = origin),
            'to', (select name from airport where id = destination)) as _source
        from flight
        union all
        select '$TEST-airports', id, to_jsonb(here) || jsonb_build_object(
            'departures', array(select id from flight where origin = here.id order by id),
            'arrivals', (select count(*) from flight where destination = here.id),
            'reaches', array(select name from flight join airport there on there.id = destination
                             where origin = here.id order by there.id))
        from airport here
        union all
        select '$TEST-plain', id, to_jsonb(airport) from airport";
    Mirror::start(&test, routes, expected).follows(&[
        "update airport set name = 'renamed' where id in (1, 5); insert into flight values (6, 7, 8)",
        "update flight set destination = 3 where id = 1; update flight set origin = 8 where id = 4",
        "delete from flight where id in (2, 3); update flight set destination = 4 where id = 5",
    ]);
}

#[test]
fn the_table_of_the_root_comes_again_by_itself_and_through_a_junction_that_points_twice_at_it() {
    let test = Fixture::new();
    test.sql(
        "create table person (id int primary key, name text, boss_id int references person on delete set null);
         create table follow (
             follower int references person on delete cascade, followed int references person on delete cascade,
             primary key (follower, followed)
         );
         insert into person select id, 'person ' || id, nullif(id / 2, 0) from generate_series(1, 15) id;
         insert into follow values (8, 9), (9, 8), (10, 10), (11, 12), (11, 13)",
    );
    let route = "
        [[route]]
        table = 'person'
        index = '$TEST-people'
        embed.reports = { table = 'person', on = { boss_id = 'id' }, pluck = 'name' }
        embed.follows = { table = 'person', through = { table = 'follow', on = 'follower' }, on = 'followed', pluck = 'name' }
        embed.fans = { table = 'person', through = { table = 'follow', on = 'followed' }, on = 'follower', pluck = 'name' }
        [route.embed.boss]
        table = 'person'
        on = { id = 'boss_id' }
        include = ['name']
        embed.boss = { table = 'person', on = { id = 'boss_id' }, pluck = 'name' }
        embed.team = { table = 'person', on = { boss_id = 'id' }, pluck = 'name' }";
    let expected = documents(
        "select me.*, array(select name from person where boss_id = me.id order by id) as reports,
            array(select name from follow join person on id = followed where follower = me.id order by id) as follows,
            array(select name from follow join person on id = follower where followed = me.id order by id) as fans,
            (select jsonb_build_object('name', name, 'boss', (select name from person where id = boss.boss_id),
                                       'team', array(select name from person where boss_id = boss.id order by id))
             from person boss where id = me.boss_id) as boss
         from person me",
    );
    Mirror::start(&test, route, &expected).follows(&[
        "update person set name = 'renamed' where id in (2, 12)",
        "insert into follow values (14, 15); delete from follow where follower = 8;
         update follow set followed = 1 where followed = 13; insert into person values (16, 'new', 3)",
        "update person set boss_id = 7 where id = 4; update person set boss_id = 1 where id = 1",
        "delete from person where id in (5, 12)",
    ]);
}

#[test]
fn a_junction_lies_under_another_junction() {
    let test = Fixture::new();
    test.sql(
        "create table book (id int primary key);
         create table author (id int primary key, name text);
         create table prize (id int primary key, name text);
         create table wrote (id int primary key, book_id int references book, author_id int references author on delete cascade);
         create table won (id int primary key, author_id int references author on delete cascade,
                           prize_id int references prize on delete cascade);
         insert into book select generate_series(1, 8);
         insert into author select id, 'author ' || id from generate_series(1, 8) id;
         insert into prize select id, 'prize ' || id from generate_series(1, 8) id;
         insert into wrote select id, id, id from generate_series(1, 7) id union all values (8, 1, 2);
         insert into won select id, id, id from generate_series(1, 7) id union all values (8, 1, 2)",
    );
    let route = "
        [[route]]
        table = 'book'
        index = '$TEST-books'
        [route.embed.authors]
        table = 'author'
        through = 'wrote'
        order_by = 'name desc'
        embed.prizes = { table = 'prize', through = 'won', pluck = 'name' }";
    let expected = documents(
        "select id, array(
            select to_jsonb(author) || jsonb_build_object('prizes', array(
                select name from won join prize on prize.id = prize_id where won.author_id = author.id order by prize.id))
            from wrote join author on author.id = author_id where book_id = book.id order by name desc) as authors
         from book",
    );
    Mirror::start(&test, route, &expected).follows(&[
        "update prize set name = 'renamed' where id = 2; insert into won values (9, 3, 8);
         delete from won where id = 4; update won set author_id = 6 where id = 5; update wrote set book_id = 8 where id = 7",
        "delete from wrote where id = 8; delete from prize where id = 8; delete from author where id = 6;
         update wrote set author_id = 8 where id = 4; update won set prize_id = 1 where id = 7",
    ]);
}

#[test]
fn composite_keys_link_by_all_of_their_columns_whatever_their_types() {
    let test = Fixture::new();
    test.sql(
        r#"create table "Account" (tenant text, opened date, name text, primary key (tenant, opened));
           create table invoice (
               tenant text, number bigint, opened date, primary key (number, tenant),
               foreign key (opened, tenant) references "Account" (opened, tenant)
           );
           create table line (
               batch uuid, "Place" text, tenant varchar(20), number int, amount numeric, primary key (batch, "Place"),
               foreign key (tenant, number) references invoice (tenant, number)
           );
           insert into "Account" select tenant, date '2026-01-01' + day, tenant || day
           from unnest(array['a', 'b "c", {d}', '']) tenant, generate_series(0, 1) day;
           insert into invoice select tenant, opened - date '2026-01-01', opened from "Account";
           insert into line select md5(tenant)::uuid, number || place, tenant, number, 1.50
           from invoice, unnest(array['|x', '\,y']) place"#,
    );
    let route = r#"
        [[route]]
        table = "invoice"
        index = "$TEST-invoices"
        embed.account = { table = '"Account"', on = ["opened", "tenant"], pluck = "name" }
        embed.lines = { table = "line", include = ["batch", "Place", "amount"] }
        embed.count = { table = "line", on = { number = "number", tenant = "tenant" }, aggregate = "count" }
    "#;
    let expected = r#"
        select number || '|' || tenant as _id, to_jsonb(invoice) || jsonb_build_object(
            'account', (select name from "Account" where (tenant, opened) = (invoice.tenant, invoice.opened)),
            'lines', lines, 'count', cardinality(lines)) as _source
        from invoice, lateral (select array(
            select to_jsonb(line) - 'tenant' - 'number' from line
            where (tenant, number) = (invoice.tenant, invoice.number) order by batch, "Place") as lines) listed"#;
    Mirror::start(&test, route, expected).follows(&[
        r#"update "Account" set name = 'renamed' where tenant like 'b%' and opened = '2026-01-01';
           delete from line where tenant like 'b%' and "Place" = '1\,y';
           update line set tenant = '' where tenant = 'a' and "Place" = '0|x';
           update line set number = null where tenant = 'a' and "Place" = '1|x';
           update invoice set opened = '2026-01-01' where tenant = '' and number = 1"#,
        "update line set number = 0 where number is null; update line set amount = 2 where tenant = '' and number = 1",
    ]);
}
