//! What each key of an embed does, and what the route's own keys can read of it.

use serde_json::json;

use super::{Mirror, documents, offered_sql, refusal, shop};

#[test]
fn lists_are_filtered_ordered_limited_and_shaped() {
    let test = shop();
    test.sql(
        "alter table item add removed_at timestamptz;
         create schema notes;
         create table notes.remark (id int primary key, kind text, subject int, labels text, made_at timestamptz);
         insert into notes.remark select id, (array['order', 'product'])[1 + id % 2], id / 3, 'a,b' || id,
             timestamptz '2026-01-31 10:00:00.5Z' + id * interval '1 day' from generate_series(3, 20) id",
    );
    let route = r#"
        [[route]]
        table = "orders"
        index = "$TEST-orders"
        include = ["id"]

        [route.embed.item]

        [route.embed.dearest]
        table = "item"
        filter = "${empty removed_at}"
        order_by = "price desc"
        limit = 2
        pluck = "id"

        [route.embed.cheapest]
        table = "item"
        many = false
        order_by = ["price", "id desc"]
        include = ["id", "price"]

        [route.embed.customers]
        table = "customer"
        many = true
        pluck = "name"

        [route.embed.remarks]
        table = "notes.remark"
        on = { subject = "id" }
        filter = "${kind == 'order'}"
        exclude = ["kind", "subject"]
        fields.made_at.rename = "at"
        fields.labels.split = ","
        fields.about.value = "${kind}-${subject}"
    "#;
    let expected = documents(
        "select id,
            array(select to_jsonb(item) from item where order_id = orders.id order by id) as item,
            array(select id from item where order_id = orders.id and removed_at is null
                  order by price desc, id limit 2) as dearest,
            (select jsonb_build_object('id', id, 'price', price) from item where order_id = orders.id
             order by price, id desc limit 1) as cheapest,
            array(select name from customer where id = customer_id) as customers,
            array(select jsonb_build_object('id', id, 'at', made_at, 'labels', string_to_array(labels, ','),
                                            'about', kind || '-' || subject)
                  from notes.remark where subject = orders.id and kind = 'order' order by id) as remarks
         from orders",
    );
    Mirror::start(&test, route, &expected).follows(&[
        // The key breaks a tie, wherever the rows lie in the table.
        "update item set price = 5 where id in (2, 3); update item set price = 5 where id = 1;
         update item set removed_at = now() where order_id = 2;
         update item set price = null where id = 7;
         update notes.remark set kind = 'order' where id = 13;
         update notes.remark set kind = 'product' where id = 16",
        "delete from item where id = 1; update item set removed_at = null where id = 5;
         delete from notes.remark where id = 12; update notes.remark set subject = 11 where id = 18",
    ]);
}

#[test]
fn aggregates_follow_the_rows_that_they_only_count() {
    let test = shop();
    let route = r#"
        [[route]]
        table = "orders"
        index = "$TEST-orders"
        embed.lines = { table = "item", aggregate = "count" }
        embed.dear = { table = "item", aggregate = "count", filter = "${price > 6}" }
        embed.total = { table = "item", aggregate = "sum", of = "price" }
        embed.mean = { table = "item", aggregate = "avg", of = "price" }
        embed.least = { table = "item", aggregate = "min", of = "price" }
        embed.last_tag = { table = "tag", through = "order_tag", aggregate = "max", of = "name" }
    "#;
    let expected = documents(
        "select orders.*, figures.*,
            (select max(name) from order_tag join tag on id = tag_id where order_id = orders.id) as last_tag
         from orders, lateral (
            select count(*) as lines, count(*) filter (where price > 6) as dear, sum(price) as total,
                   avg(price) as mean, min(price) as least
            from item where order_id = orders.id) figures",
    );
    Mirror::start(&test, route, &expected).follows(&[
        "delete from item where id = 1; delete from item where order_id = 2;
         update item set order_id = 11 where id = 7; update item set price = 999.99 where id = 10;
         insert into item values (31, 12, 1, null), (32, 5, 1, null); delete from order_tag where order_id = 6",
        "update tag set name = 'the last' where id = 1",
    ]);
    let fields = test.mapped_fields("$TEST-orders");
    let types = ["lines", "total", "mean", "least", "last_tag"].map(|name| &fields[name]["type"]);
    assert_eq!(types, ["long", "double", "double", "double", "text"]);
}

#[test]
fn a_flattened_row_joins_its_parent_and_a_nested_list_is_searched_by_the_element() {
    let test = shop();
    let route = |customer: &str| {
        format!(
            "[[route]]
             table = 'orders'
             index = '$TEST-orders'
             embed.customer = {{ flatten = true, {customer} }}
             [route.embed.items]
             table = 'item'
             nested = true
             include = ['id', 'price']
             fields.price.mapping = {{ type = 'scaled_float', scaling_factor = 100 }}
             embed.product = {{ flatten = true, include = ['name'] }}"
        )
    };
    let clashing = test.file(&route("include = ['id', 'name']")).write();
    refusal(&test, &clashing, &["two fields", "`id`"]);

    let expected = documents(
        "select orders.*, (select name from customer where id = customer_id) as buyer,
            array(select jsonb_build_object('id', id, 'price', price, 'name', (select name from product where id = product_id))
                  from item where order_id = orders.id order by id) as items
         from orders",
    );
    let route = route("include = ['name'], fields.name.rename = 'buyer'");
    Mirror::start(&test, &route, &expected).follows(&[
        "update customer set name = 'renamed' where id = 2; update orders set customer_id = null where id = 2;
         update item set product_id = null where id = 9",
    ]);

    let items = &test.mapped_fields("$TEST-orders")["items"];
    let types = ["id", "price", "name"].map(|name| &items["properties"][name]["type"]);
    assert_eq!(types, ["long", "scaled_float", "text"]);
    let first_item_at = |price: f64| {
        let both = json!([{"term": {"items.id": 1}}, {"term": {"items.price": price}}]);
        let query = json!({"nested": {"path": "items", "query": {"bool": {"filter": both}}}});
        test.found_ids("$TEST-orders", query)
    };
    assert_eq!(first_item_at(7.25), ["1"]);
    // The price of that order's second item.
    assert_eq!(first_item_at(3.25), [""; 0]);
}

#[test]
fn an_embedded_value_moves_its_document_even_when_it_is_kept_out_of_it() {
    let test = shop();
    let routes = r#"
        [[route]]
        table = "orders"
        index = "$TEST-country-${record:value('/customer/country_id')}"
        routing = "${record:value('/customer/name')}"
        settings = { number_of_shards = 2 }
        exclude = ["customer"]
        fields.buyer.value = "${str:toUpper(record:value('/customer/name'))}"
        embed.customer = {}
        embed.prices = { table = "item", pluck = "price" }

        [[route]]
        table = "item"
        index = "$TEST-purchases"
        parent_id = "customer-${record:value('/purchase/customer_id')}"
        join = { field = "relation", name = "item", parent = "customer" }
        exclude = ["purchase"]
        embed.purchase = { table = "orders" }
    "#;
    let expected = "
        select '$TEST-country-' || country_id as _index, orders.id as _id, name as _routing,
            to_jsonb(orders) || jsonb_build_object('buyer', upper(name),
                'prices', array(select price from item where order_id = orders.id order by id)) as _source
        from orders join customer on customer.id = customer_id
        union all
        select '$TEST-purchases', item.id, parent,
            to_jsonb(item) || jsonb_build_object('relation', jsonb_build_object('name', 'item', 'parent', parent))
        from item join orders on orders.id = order_id, concat('customer-', customer_id) parent";
    Mirror::start(&test, routes, expected).follows(&[
        "update customer set country_id = 1 where id = 2; update customer set name = 'renamed' where id = 3;
         update orders set customer_id = 6 where id = 3",
        "insert into country values (4, 'new'); update customer set country_id = 4 where id = 2;
         delete from item where id = 4; delete from orders where id = 3",
        "delete from customer where id = 2",
    ]);
}

#[test]
fn a_filter_on_an_embedded_value_removes_and_restores_documents() {
    let test = shop();
    let route = r#"
        [[route]]
        table = "orders"
        index = "$TEST-orders"
        filter = "${record:value('/customer/country') != 'closed' and record:value('/tags') > 0}"
        embed.customer = { include = ["name"], embed.country = { pluck = "name" } }
        embed.tags = { table = "order_tag", aggregate = "count" }
        embed.prices = { table = "item", pluck = "price" }
    "#;
    let expected = documents(
        "select orders.*, jsonb_build_object('name', customer.name, 'country', country.name) as customer, tags,
            array(select price from item where order_id = orders.id order by id) as prices
         from orders join customer on customer.id = customer_id join country on country.id = country_id,
            lateral (select count(*) as tags from order_tag where order_id = orders.id) counted
         where country.name <> 'closed' and tags > 0",
    );
    Mirror::start(&test, route, &expected).follows(&[
        "update country set name = 'closed' where id = 1; delete from order_tag where order_id = 1;
         insert into order_tag values (12, 1)",
        // Order 2 has no document now, so nothing that is searched for can lead to it.
        "delete from item where id = 4; update customer set country_id = 2 where id = 6",
        "update country set name = 'open' where id = 1; insert into order_tag values (1, 1)",
    ]);
}

#[test]
fn a_filter_that_a_search_could_not_serve_is_refused_with_the_statement_that_mends_it() {
    let test = shop();
    let route = r#"
        [[route]]
        table = "orders"
        index = "$TEST-orders"
        filter = "${record:value('/lines') < 3}"
        embed.lines = { table = "item", aggregate = "count" }
    "#;
    let file = test.file(route).write();
    let problems = refusal(&test, &file, &["ALTER TABLE", "`item`"]);
    test.sql(&offered_sql(&problems, "REPLICA IDENTITY")[0]);

    let expected = documents(
        "select orders.*, lines from orders, lateral (select count(*) as lines from item where order_id = orders.id) counted
         where lines < 3",
    );
    Mirror::start(&test, route, &expected).follows(&[
        "delete from item where id = 1; update item set order_id = 11 where id = 4;
         insert into item select id, 12 from generate_series(31, 33) id",
    ]);
}
