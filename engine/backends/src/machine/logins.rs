//! The newest logins of the coding agents in a machine. A rewind must not bring back tokens that were replaced.

use std::io::Write;
use std::path::PathBuf;

use belay_history::sandbox::Sandbox;
use belay_store::{decode, encode};
use belay_wire::inside::{Login, MAX_LOGIN};

#[derive(Default)]
pub struct Logins {
    /// The file that keeps the logins after the supervisor exits.
    file: Option<PathBuf>,
    /// The paths in the guest at which agents keep their logins.
    pub paths: Vec<String>,
    newest: Vec<Login>,
}

impl Logins {
    /// Loads the sandbox's saved logins. If that file is missing, the machine keeps the logins of its checkpoint.
    pub fn of(sandbox: &Sandbox) -> Self {
        let file = sandbox.directory().join("logins");
        let newest = std::fs::read(&file).ok().and_then(|bytes| decode(&bytes).ok()).unwrap_or_default();
        Self { file: Some(file), paths: (sandbox.engine.wiring.agents.login_paths)(), newest }
    }

    pub fn newest(&self) -> &[Login] {
        &self.newest
    }

    /// Saves the logins that have changed. A missing or empty login file has been deleted or is being written, so its
    /// last good copy is kept.
    pub fn update(&mut self, reported: Vec<Login>) {
        let is_news = |login: &Login| {
            (1..=MAX_LOGIN).contains(&login.content.len())
                && !self.newest.contains(login)
                && self.paths.contains(&login.path)
        };
        let news: Vec<Login> = reported.into_iter().filter(is_news).collect();
        let Some(file) = self.file.as_ref().filter(|_| !news.is_empty()) else { return };
        for login in news {
            self.newest.retain(|old| old.path != login.path);
            self.newest.push(login);
        }
        let save = || {
            let mut staged = tempfile::NamedTempFile::new_in(file.with_file_name(""))?;
            staged.write_all(&encode(&self.newest))?;
            std::io::Result::Ok(staged.persist(file)?)
        };
        // This must not fail the checkpoint: the supervisor still has the logins in memory.
        if let Err(error) = save() {
            eprintln!("cannot keep the logins: {error}");
        }
    }
}
