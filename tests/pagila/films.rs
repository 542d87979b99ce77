//! A film with its actors, categories, language and stock count, through random changes and kills.

use std::sync::atomic::{AtomicU32, Ordering};

use fastrand::Rng;

use crate::support::{Fixture, wait_until, while_repeating};

const ROUNDS: u32 = 6;

const ROUTE: &str = r#"
    [[route]]
    table = "film"
    index = "$TEST-films"
    embed.actors = { table = "actor", through = "film_actor", include = ["first_name", "last_name"], order_by = "last_name" }
    embed.categories = { table = "category", through = "film_category", pluck = "name" }
    embed.language = { on = "language_id", include = ["name"] }
    embed.copies = { table = "inventory", aggregate = "count" }
"#;

const EXPECTED: &str = "
    select film_id as _id, to_jsonb(film) || jsonb_build_object(
        'actors', array(select jsonb_build_object('first_name', first_name, 'last_name', last_name)
                        from film_actor join actor using (actor_id) where film_id = film.film_id order by last_name, actor_id),
        'categories', array(select name from film_category join category using (category_id)
                            where film_id = film.film_id order by category_id),
        'language', (select jsonb_build_object('name', name) from language where language_id = film.language_id),
        'copies', coalesce(copies, 0)) as _source
    from film left join (select film_id, count(*) as copies from inventory group by film_id) stock using (film_id)";

/// Rentals would keep most of the stock from being deleted. With films in every language, renaming
/// one does not build them all, which would cover for a change that was missed.
const PREPARATION: &str = "
    alter table rental drop constraint rental_inventory_id_fkey;
    insert into language (name) select 'Language ' || n from generate_series(1, 40) n;
    update film set language_id = (select array_agg(language_id) from language)[1 + film_id % 46]";

/// `{n}` is a random number, and `{film}` and its like are the keys of rows that it picks.
const CHANGES: [&str; 16] = [
    "update film set length = 60 + {n} % 120 where film_id = {film}",
    "update film set language_id = {language} where film_id = {film}",
    "update film set film_id = (select max(film_id) + 1 from film) where film_id = {film}",
    "insert into film (film_id, title, language_id) select max(film_id) + 1, 'FILM {n}', {language} from film",
    "delete from film_actor where film_id = {film}; delete from film_category where film_id = {film};
     delete from inventory where film_id = {film}; delete from film where film_id = {film}",
    "update actor set last_name = upper(left(md5('{n}'), 8)) where actor_id = {actor} and {n} % 4 = 0",
    "update actor set last_update = now() where actor_id = {actor} and {n} % 4 = 0",
    "insert into film_actor values ({actor}, {film}) on conflict do nothing",
    "delete from film_actor where film_id = {film} and actor_id % 2 = {n} % 2",
    "update category set name = 'Category {n}' where category_id = {category} and {n} % 8 = 0",
    "insert into film_category values ({film}, {category}) on conflict do nothing",
    "delete from film_category where film_id = {film}",
    "update language set name = 'Language {n}' where language_id = {language} and {n} % 4 = 0",
    "insert into inventory (film_id, store_id) values ({film}, 1)",
    "update inventory set film_id = {film} where inventory_id = {inventory}",
    "delete from inventory where inventory_id = {inventory}",
];

fn change(random: &mut Rng) -> String {
    let sql = random.choice(CHANGES).unwrap();
    let sql = sql.replace("{n}", &random.u16(..).to_string());
    let tables = ["film", "actor", "category", "language", "inventory"];
    tables.iter().fold(sql, |sql, table| {
        let place = random.u16(..);
        let key = format!(
            "(select {table}_id from {table} order by 1 offset {place} % (select count(*) from {table}) limit 1)"
        );
        sql.replace(&format!("{{{table}}}"), &key)
    })
}

pub fn stay_equal_through_changes_and_kills(test: &Fixture, seed: u64) {
    test.sql(PREPARATION);
    let file = test.file(ROUTE).write();
    let run = || test.walroute(&["run", &file]).spawn();
    let mut random = Rng::with_seed(seed);
    let (application, changes) = (test.session(), AtomicU32::new(0));
    let await_changes = |more| {
        let enough = changes.load(Ordering::Relaxed) + more;
        wait_until("the application to write", || {
            changes.load(Ordering::Relaxed) >= enough
        });
    };

    let mut walroute = run();
    for _ in 0..ROUNDS {
        let mut writer = random.fork();
        let write = || {
            application.sql(&change(&mut writer));
            changes.fetch_add(1, Ordering::Relaxed);
        };
        walroute = while_repeating(write, || {
            walroute.wait_for_log("following the slot");
            await_changes(random.u32(1..60));
            walroute.kill();
            await_changes(10);
            let mut successor = run();
            successor.wait_for_log("following the slot");
            await_changes(40);
            successor
        });
        test.wait_until_confirmed(&mut walroute);
        test.assert_documents("$TEST-films", EXPECTED);
        test.assert_no_dead_letters();
    }
    test.walroute(&["verify", &file]).run().succeeds();
    walroute.terminate().succeeds();
    let changes = changes.into_inner();
    println!("films: all equal their SQL, after {changes} changes and {ROUNDS} kills");
}
