//! The files that `init --from-pgsync` prints make the documents that PGSync made. Its examples are
//! not in the repository: `scripts/test --test pgsync -- FOLDER`.

// Public, as this program needs only a part of it.
#[doc(hidden)]
#[expect(clippy::new_without_default)]
#[path = "../integration/support/mod.rs"]
pub mod support;

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use clap::Parser;
use serde_json::{Map, Value};

use support::Fixture;

/// Converts each of PGSync's schemas, runs the result, and compares the documents.
#[derive(Parser)]
#[command(bin_name = "scripts/test --test pgsync --")]
struct Arguments {
    /// Holds NAME.schema.json, NAME.sql and NAME.documents.jsonl for each case
    folder: PathBuf,
}

fn main() {
    let folder = Arguments::parse().folder.canonicalize().unwrap();
    let files = folder.read_dir().unwrap();
    let files = files.map(|file| file.unwrap().file_name().into_string().unwrap());
    let cases = files.filter_map(|file| Some(file.strip_suffix(".schema.json")?.to_owned()));
    let mut cases = Vec::from_iter(cases);
    cases.sort();
    assert!(!cases.is_empty(), "{} has no case", folder.display());
    for case in cases {
        check(&folder, &case);
    }
}

fn check(folder: &Path, case: &str) {
    let path = |ending: &str| folder.join(format!("{case}.{ending}"));
    let test = Fixture::new();
    test.sql(&read_to_string(path("sql")).unwrap());
    let expected = documents(&read_to_string(path("documents.jsonl")).unwrap());
    for way in ["alone", "with_catalog"] {
        let index = convert_and_run(&test, &path("schema.json"), way);
        let found = test.sources(&index);
        let lost = compare(&expected, &found).unwrap_or_else(|| {
            panic!("{case}, {way}: PGSync made\n{expected:#}\nand walroute\n{found:#}")
        });
        let count = expected.as_object().unwrap().len();
        match lost {
            0 => println!("{case}, {way}: {count} documents equal PGSync's"),
            _ => {
                println!(
                    "{case}, {way}: {count} documents differ only by {lost} rows that PGSync missed"
                )
            }
        }
    }
}

/// Returns the index.
fn convert_and_run(test: &Fixture, schema: &Path, way: &str) -> String {
    let name = test.expand(&format!("$TEST_{way}"));
    let (schema, target) = (schema.to_str().unwrap(), &test.cluster.url);
    let mut init = test.walroute(&["init", "--from-pgsync", schema, "--target", target]);
    if way != "alone" {
        init = init.env("DATABASE_URL", test.database_url());
    }
    let mut file: toml::Table = init.run().succeeds().stdout.parse().unwrap();
    file["name"] = name.as_str().into();
    file["route"][0]["index"] = name.as_str().into();
    let file = test.write("converted.toml", &file.to_string());
    let run = test.walroute(&["run", &file, "--until-caught-up"]);
    run.env("DATABASE_URL", test.database_url())
        .run()
        .succeeds();
    name
}

fn documents(lines: &str) -> Value {
    let document = |line| {
        let mut document: Value = serde_json::from_str(line).unwrap();
        let id = document["_id"].as_str().unwrap().to_owned();
        (id, document["_source"].take())
    };
    Map::from_iter(lines.lines().map(document)).into()
}

/// `None` if they differ, apart from the order of lists, `[]` for null, and `_walroute`.
///
/// PGSync joins a junction wrongly when it has a column named like the embedded table's link, and
/// writes a null for each row that it then misses. Any row matches such a null, and they are counted.
fn compare(theirs: &Value, ours: &Value) -> Option<usize> {
    let is_same = match (theirs, ours) {
        (Value::Object(theirs), Value::Object(ours)) => {
            let count = ours.keys().filter(|name| *name != "_walroute").count();
            let members = theirs.iter().map(|(name, it)| compare(it, ours.get(name)?));
            return members.sum::<Option<_>>().filter(|_| count == theirs.len());
        }
        (Value::Array(theirs), Value::Array(ours)) if theirs.len() == ours.len() => {
            let (mut unmatched, mut lost) = (Vec::from_iter(ours), 0);
            for item in theirs.iter().filter(|item| !item.is_null()) {
                let mut candidates = unmatched.iter().enumerate();
                let (place, inside) =
                    candidates.find_map(|(place, it)| Some((place, compare(item, it)?)))?;
                unmatched.swap_remove(place);
                lost += inside;
            }
            let is_lost = |it: &&Value| !it.is_null();
            return Some(lost + unmatched.into_iter().filter(is_lost).count());
        }
        (Value::Null, Value::Array(ours)) => ours.is_empty(),
        (Value::Number(theirs), Value::Number(ours)) if theirs.is_f64() || ours.is_f64() => {
            theirs.as_f64() == ours.as_f64()
        }
        _ => theirs == ours,
    };
    is_same.then_some(0)
}
