//! The newest logins of the coding agents in a machine. A rewind must not bring back tokens that were replaced.

use std::io::Write;
use std::path::PathBuf;

use belay_store::{decode, encode};
use belay_wire::inside::{Login, MAX_LOGIN};

use crate::agents::Agent;
use crate::sandbox::Sandbox;

#[derive(Default)]
pub(crate) struct Logins {
    /// Where they outlast the supervisor.
    file: Option<PathBuf>,
    newest: Vec<Login>,
}

impl Logins {
    /// Without the file, the machine has the logins of its checkpoint.
    pub(crate) fn of(sandbox: &Sandbox) -> Self {
        let file = sandbox.directory().join("logins");
        let newest = std::fs::read(&file).ok().and_then(|bytes| decode(&bytes).ok()).unwrap_or_default();
        Self { file: Some(file), newest }
    }

    pub(super) fn paths() -> Vec<String> {
        Agent::ALL.iter().flat_map(|agent| agent.login_paths()).collect()
    }

    pub(crate) fn newest(&self) -> &[Login] {
        &self.newest
    }

    /// One that is missing or empty has been deleted or is being written, and the last good copy stays.
    pub(super) fn update(&mut self, reported: Vec<Login>) {
        let is_news = |login: &Login| {
            (1..=MAX_LOGIN).contains(&login.content.len())
                && !self.newest.contains(login)
                && Self::paths().contains(&login.path)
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
        // No checkpoint fails for this: they are still in memory here.
        if let Err(error) = save() {
            eprintln!("cannot keep the logins: {error}");
        }
    }
}
