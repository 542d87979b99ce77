//! The routes, the application's writes, and the migrations.

pub const ROUTES: &str = r#"
    [[route]]
    name = "plain"
    table = ["actor", "address", "category", "city", "country", "customer", "film*", "inventory", "language", "rental", "store"]
    index = "$TEST-${table_name}"

    [[route]]
    table = "staff"
    index = "$TEST-staff"
    exclude = ["password", "picture"]

    [[route]]
    table = "payment"
    index = "$TEST-payment-${YYYY()}-${MM()}"
    time_basis = "${payment_date}"
    id = ["payment_id"]
"#;

/// The documents of the routes that do more than mirror a table under its key.
pub const SHAPED: [&str; 2] = [
    "select '$TEST-staff', staff_id::text, to_jsonb(staff) - 'password' - 'picture' from staff",
    "select '$TEST-payment-' || to_char(payment_date, 'YYYY-MM'), payment_id::text, to_jsonb(payment) from payment",
];

/// The views would forbid most migrations. A tenth of the films get a value that is stored out of line.
pub const PREPARATION: &str = "
    do $$ declare view regclass; begin
        for view in select oid from pg_class where relkind = 'v' and relnamespace = 'public'::regnamespace loop
            execute format('drop view %s', view);
        end loop;
    end $$;
    alter table film alter description set storage external;
    update film set description = repeat(description || ' ', 40) where film_id % 10 = 0;
    analyze";

/// `{n}` counts the writes. They name only columns that no migration takes away, and payments only in
/// months that stay.
pub const WRITES: [&str; 9] = [
    "update film set length = 60 + {n} % 120 where film_id = {n} * 10 % 1000 + {n} % 2",
    "update customer set first_name = 'NAME {n}' where customer_id = {n} % 599 + 1",
    "with rented as (
         insert into rental (rental_date, inventory_id, customer_id, staff_id)
         values (clock_timestamp(), {n} % 4000 + 1, {n} % 599 + 1, 1) returning *
     )
     insert into payment (customer_id, staff_id, rental_id, amount, payment_date)
     select customer_id, 1, rental_id, 2.99, timestamptz '2022-06-01Z' + {n} * interval '1 s' from rented",
    "update rental set return_date = now() where rental_id = {n} * 7 % 16000",
    "update payment set payment_date = payment_date - interval '30 days'
     where payment_id = (select min(payment_id) from payment_p2022_06)",
    "delete from payment where payment_id = (select max(payment_id) from payment_p2022_04)",
    "delete from film_actor where (actor_id, film_id) =
         (select actor_id, film_id from film_actor where actor_id = {n} % 200 + 1 limit 1)",
    "update actor set actor_id = actor_id + 1000 where actor_id = {n} % 200 + 1",
    "update address set phone = '{n}' where address_id = {n} % 600 + 1; update staff set username = 'user {n}' where staff_id = 1",
];

pub enum Step {
    Sql(&'static str),
    DropSlot,
    DeleteIndex(&'static str),
    AwaitParked(&'static str),
}

use Step::{AwaitParked, DeleteIndex, DropSlot, Sql};

/// Every document is checked after each act. Within one, a table has one cause for a backfill, so that
/// no remedy covers for another that is missing.
pub const ACTS: [(&str, &[Step]); 6] = [
    ("the first copy", &[Sql("alter table rental add channel text default 'shop'")]),
    (
        "columns",
        &[
            Sql("alter table film add published boolean default true"),
            Sql("alter table customer drop email"),
            Sql("alter table address rename district to region"),
            Sql("alter table actor alter last_name type text using initcap(last_name)"),
            Sql("alter table payment alter amount type numeric(7, 2) using amount * 1.2"),
            Sql("alter table staff drop picture"),
            Sql("vacuum full rental"),
        ],
    ),
    (
        "types and new tables",
        &[
            Sql("alter type mpaa_rating rename value 'NC-17' to 'Adults'"),
            Sql("create table film_review (review_id int primary key, film_id int, stars int);
                 insert into film_review select film_id, film_id, film_id % 5 from film"),
            Sql("create table payment_p2022_08 (like payment including all);
                 insert into payment_p2022_08 (customer_id, staff_id, rental_id, amount, payment_date)
                 select customer_id, staff_id, rental_id, amount, timestamptz '2022-08-15Z' from payment_p2022_07;
                 alter table payment attach partition payment_p2022_08 for values from ('2022-08-01Z') to ('2022-09-01Z')"),
            Sql("alter publication walroute_$TEST drop table city; update city set city = upper(city);
                 alter publication walroute_$TEST add table city"),
            DeleteIndex("$TEST-customer"),
        ],
    ),
    (
        "partitions that go",
        &[
            Sql("drop table payment_p2022_01"),
            Sql("alter table payment detach partition payment_p2022_02"),
            Sql("truncate payment_p2022_03"),
            Sql("drop table film_review"),
            Sql("alter table rental alter channel type text using channel || '-' || staff_id"),
        ],
    ),
    (
        "a parked route",
        &[
            Sql("alter table payment_p2022_08 set unlogged; update payment_p2022_08 set amount = 0"),
            AwaitParked("payment"),
            Sql("alter table film drop special_features"),
            Sql("alter table payment_p2022_08 set logged"),
        ],
    ),
    (
        "a lost slot",
        &[
            DeleteIndex("$TEST-payment-2022-06"),
            DropSlot,
            Sql("delete from film_category where category_id = 1"),
        ],
    ),
];
