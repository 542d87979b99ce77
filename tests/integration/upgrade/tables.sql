create type pair as (a text, b text);
create table $TEST_notes (id int primary key, title text, pair pair);
insert into $TEST_notes select id, 'note ' || id, '(a,b)' from generate_series(1, 20) id;

create table $TEST_events (id int primary key, at date) partition by range (id);
create table $TEST_events_low partition of $TEST_events for values from (minvalue) to (10);
create table $TEST_events_high partition of $TEST_events default;
insert into $TEST_events select id, date '2025-12-31' + id % 2 from generate_series(1, 20) id;

-- One row on each page: the id is the page's number.
create table $TEST_wide (id int primary key, round int, filler char(900)) with (fillfactor = 10);
insert into $TEST_wide select id, 0, '' from generate_series(0, 2999) id;
analyze;
