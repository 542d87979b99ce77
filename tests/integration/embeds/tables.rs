//! What holds for a routed table holds for an embedded one.

use super::{Mirror, ORDERS, WHOLE_ORDERS, documents, refusal, shop};
use crate::support::{Follower, HttpProxy, Timing, mirrors};

#[test]
fn large_and_generated_values_stay_whole_when_an_update_leaves_them_out() {
    let test = shop();
    test.sql(
        "create table page (
             id int primary key, order_id int references orders, number int, body text, topic text,
             next int generated always as (number + 1) stored
         );
         create table topic (id int primary key, title text, name text);
         alter table page alter body set storage external, alter topic set storage external;
         alter table topic alter title set storage external;
         alter table orders alter status set storage external;
         update orders set status = repeat(md5(id::text), 200);
         insert into topic select id, repeat(md5(id::text), 200), 'topic ' || id from generate_series(1, 4) id;
         insert into page select id, id, 1, repeat(md5(title), 200), title from topic",
    );
    // Here the link itself is such a value.
    let route = "
        [[route]]
        table = 'orders'
        index = '$TEST-orders'
        embed.pages = { table = 'page', exclude = ['topic'], embed.topics = { table = 'topic', on = { title = 'topic' }, pluck = 'name' } }";
    let expected = documents(
        "select orders.*, array(
            select to_jsonb(page) - 'topic' || jsonb_build_object('topics', array(select name from topic where title = page.topic order by id))
            from page where order_id = orders.id order by id) as pages
         from orders",
    );
    Mirror::start(&test, route, &expected).follows(&[
        "update page set number = 2 where id = 1; update page set order_id = 5 where id = 2;
         update topic set name = 'renamed' where id = 3; update orders set customer_id = 1 where id = 4",
        "update page set body = body || '!' where id = 1; update topic set id = 9, name = 'moved' where id = 3",
        "update page set body = body || '?' where id = 1; delete from topic where id = 9",
    ]);
}

#[test]
fn the_partitions_of_an_embedded_table_come_go_and_trade_rows() {
    let test = shop();
    test.sql(
        "create table payment (id int, year int, order_id int references orders, primary key (id, year)) partition by list (year);
         create table payment_1 partition of payment for values in (1);
         create table payment_2 (order_id int, year int not null, id int not null);
         alter table payment attach partition payment_2 for values in (2);
         insert into payment select id, 1 + id % 2, id from generate_series(1, 8) id",
    );
    let route = mirrors(&["orders"]) + "embed.payment = {}";
    let expected = documents(
        "select orders.*, array(select to_jsonb(payment) from payment where order_id = orders.id order by id, year) as payment
         from orders",
    );
    let mut mirror = Mirror::start(&test, &route, &expected);
    mirror.follows(&[
        "update payment set year = 1 where id = 1; update payment set year = 2, order_id = 9 where id = 2;
         delete from payment where id in (3, 4); update payment set order_id = 10 where id = 5",
    ]);
    mirror.notices(&[
        "create table payment_3 (like payment including all); insert into payment_3 values (20, 3, 11), (21, 3, 12);
         alter table payment attach partition payment_3 for values in (3)",
        "delete from payment where id = 20",
        "truncate payment_1",
        "alter table payment detach partition payment_2",
    ]);
}

#[test]
fn a_truncate_of_any_table_reaches_the_documents() {
    let test = shop();
    Mirror::start(&test, ORDERS, &documents(WHOLE_ORDERS)).notices(&[
        "truncate order_tag",
        "truncate item; insert into item values (1, 12, 1, 1)",
        "delete from item",
        "truncate orders cascade; insert into orders values (1, 'again', 2); insert into item values (1, 1, 1, 1)",
    ]);
}

#[test]
fn migrations_of_embedded_tables_reach_the_documents() {
    Timing::each_on(shop, |test, timing| {
        test.sql(
            "create type size as enum ('small'); alter table product add size size default 'small'",
        );
        let route = mirrors(&["orders"]) + "embed.item = { embed.product = {} }";
        let expected = documents(
            "select orders.*, array(
                select to_jsonb(item) || jsonb_build_object('product', (select to_jsonb(product) from product where id = product_id))
                from item where order_id = orders.id order by id) as item
             from orders",
        );
        let mut pipeline = Follower::start(test, timing, test.file(&route).write());
        for migration in [
            "alter table item add gift uuid default md5('gift')::uuid, drop picked; delete from item where id = 1",
            "alter table product rename name to title; alter table item alter price type numeric using price * 2",
            "alter type size rename value 'small' to 'little'",
        ] {
            test.sql(migration);
            pipeline.expect("$TEST-orders", &expected);
        }
        let item = &test.mapped_fields("$TEST-orders")["item"]["properties"];
        assert_eq!(item["gift"]["type"], "keyword");
    });
}

#[test]
fn a_withheld_column_of_an_embedded_row_never_reaches_the_cluster() {
    let test = shop();
    test.sql(
        "alter table customer add pin text, add phone text;
         update customer set pin = 'hush-pin' || id, phone = 'hush-phone' || id;
         create table voucher (code text primary key, order_id int references orders, worth int);
         insert into voucher select 'hush-code' || id, id, id from generate_series(1, 6) id",
    );
    let route = mirrors(&["orders"])
        + "embed.customer = { exclude = ['pin'], fields.phone.value = 'masked' }
           embed.vouchers = { table = 'voucher', include = ['worth'] }";
    let expected = documents(
        "select orders.*,
            (select to_jsonb(customer) - 'pin' || '{\"phone\": \"masked\"}' from customer where id = customer_id) as customer,
            array(select jsonb_build_object('worth', worth) from voucher where order_id = orders.id order by code) as vouchers
         from orders",
    );
    let proxy = HttpProxy::start(&test.cluster.url);
    let file = test.file(&route).target_url(&proxy.url).write();
    let mut mirror = Mirror::of_file(&test, &file, &expected);
    // The voucher's key is withheld, and is all that its delete has.
    mirror.follows(&[
        "delete from voucher where order_id = 1; update customer set name = 'renamed' where id = 3",
    ]);
    test.sql("alter table customer rename pin to digits; update customer set name = 'after'");
    test.wait_for_status(&file, "orders", "parked");
    test.sql("alter table customer rename digits to pin");
    test.wait_for_documents("$TEST-orders", &expected);

    for request in proxy.requests() {
        let text = request.text();
        assert!(!text.contains("hush"), "{} has {text}", request.target);
    }
    assert!(!mirror.walroute.log().contains("hush"));
}

#[test]
fn a_route_with_embeds_parks_alone_and_misses_no_change_of_theirs() {
    let test = shop();
    let file = test.file(&(mirrors(&["tag"]) + ORDERS)).write();
    let expected = documents(WHOLE_ORDERS);
    let mut pipeline = Follower::start(&test, Timing::Running, file);

    test.cluster.block("$TEST-orders", "write", true);
    test.sql("update item set price = 99 where id = 1");
    pipeline.expect_parked(&[("orders", &test.expand("$TEST-orders"))], &[]);
    test.sql(
        "delete from item where id = 4; update item set order_id = 11 where id = 7;
         update customer set name = 'renamed' where id = 5; insert into tag values (5, 'new')",
    );
    pipeline.expect_parked(&[], &["tag"]);
    test.cluster.block("$TEST-orders", "write", false);
    pipeline.expect("$TEST-orders", &expected);

    test.sql(
        "alter table product rename name to title; update product set title = 'renamed' where id = 1;
         delete from item where id = 13; insert into tag values (6, 'newer')",
    );
    pipeline.expect_parked(&[("orders", "name")], &["tag"]);
    test.sql("alter table product rename title to name");
    pipeline.expect("$TEST-orders", &expected);
    test.wait_for_status(&pipeline.file, "orders", "live");
}

#[test]
fn a_junction_without_a_key_is_refused_unharmed_and_works_with_a_full_identity() {
    let test = shop();
    test.sql("alter table order_tag drop constraint order_tag_pkey, alter order_id drop not null, alter tag_id drop not null");
    let file = test.file(ORDERS).write();
    refusal(&test, &file, &["order_tag", "REPLICA IDENTITY FULL"]);
    // Postgres would refuse these if the table had been published.
    test.sql("delete from order_tag where order_id = 1; update order_tag set order_id = 1 where order_id = 2");

    test.sql("alter table order_tag replica identity full");
    Mirror::start(&test, ORDERS, &documents(WHOLE_ORDERS)).follows(&[
        "insert into order_tag values (11, 1), (11, 1), (null, 1), (12, null); delete from order_tag where order_id = 3;
         update order_tag set order_id = 2 where order_id = 4",
        "delete from order_tag where ctid = (select min(ctid) from order_tag where order_id = 11)",
    ]);
}
