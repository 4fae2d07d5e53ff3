//! A program that keeps an SQLite database open, as a development server does.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::{Background, World};

/// Runs each line of its input as one statement, and answers with one line.
const PROGRAM: &str = r#"
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60)
for line in sys.stdin:
    try:
        print(*("|".join(map(str, row)) for row in db.execute(line).fetchall()), flush=True)
    except sqlite3.Error as error:
        print("error:", error, flush=True)
db.close()
"#;

pub struct Application(Background);

impl Application {
    /// Starts the program. `database` is a path relative to the project.
    pub fn start(world: &World, database: &str) -> Self {
        let mut python = world.command("python3");
        python.args(["-ISc", PROGRAM, database]).stdin(Stdio::piped()).stdout(Stdio::piped());
        Self(Background(python.spawn().unwrap()))
    }

    /// Runs statements that are separated by `;;`, and returns the rows of the last statement, as in `1|a 2|b`.
    #[track_caller]
    pub fn sql(&mut self, statements: &str) -> String {
        let (child, mut rows) = (&mut self.0.0, String::new());
        for statement in statements.split(";;") {
            writeln!(child.stdin.as_mut().unwrap(), "{}", statement.replace('\n', " ")).unwrap();
            rows.clear();
            BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut rows).unwrap();
            assert!(rows.ends_with('\n') && !rows.starts_with("error:"), "{statement}: {rows}");
        }
        rows.trim_end().to_owned()
    }

    /// Closes the database, which merges its WAL into the main file.
    pub fn stop(mut self) {
        assert!(self.0.0.wait().unwrap().success());
    }
}
