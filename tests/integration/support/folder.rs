//! A test's unique name and temporary folder: all that a test without servers needs.

use std::path::PathBuf;

use tempfile::TempDir;

use super::NAME_PLACEHOLDER;
use super::command::Walroute;

pub struct Folder {
    /// What `$TEST` stands for. Valid as a pipeline, database, role, table or index name.
    pub name: String,
    directory: TempDir,
}

impl Folder {
    pub fn new() -> Self {
        Self {
            name: format!("t{}", &uuid::Uuid::new_v4().simple().to_string()[..10]),
            directory: TempDir::new().unwrap(),
        }
    }

    /// Replaces `$TEST`.
    pub fn expand(&self, text: &str) -> String {
        text.replace(NAME_PLACEHOLDER, &self.name)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.directory.path().join(self.expand(file))
    }

    /// Writes text, with `$TEST` replaced, and returns the file's full path.
    pub fn write(&self, file: &str, text: &str) -> String {
        let path = self.path(file);
        std::fs::write(&path, self.expand(text)).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// The binary, to be run in this folder with a clean environment.
    pub fn walroute(&self, arguments: &[&str]) -> Walroute {
        let arguments = arguments.iter().map(|argument| self.expand(argument));
        Walroute::new(self.directory.path(), arguments)
    }
}
