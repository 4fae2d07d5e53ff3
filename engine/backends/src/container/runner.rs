//! Runs a container's programs, through its supervisor.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use belay_base::error::{Error, Result};
use belay_base::path::{TreePath, host_path};
use belay_history::sandbox::{Engine, Locked, Sandbox};
use belay_wire::{Attachment, Program, Task, User};

use super::spec::ContainerSpec;
use super::variables;
use crate::output::Relay;
use crate::program::{Exec, NewTerminal, Process, Runner, Streams, ask_host};
use crate::stream::Stream;
use crate::supervised::{control, programs};

impl Runner for ContainerSpec {
    fn working_directory(&self) -> &Path {
        host_path(self.folders[0].place.as_bytes())
    }

    fn check(&self, sandbox: &Sandbox, exec: &Exec) -> Result<()> {
        match exec.user {
            Some(_) => {
                Err(Error::usage(format!("{} is a container, where every program runs as you", sandbox.name))
                    .with_hint("a machine has root and other users"))
            }
            None => Ok(()),
        }
    }

    /// The real home has the user's settings, and no program in a container can change it.
    fn ask_untouched(&self, engine: &Engine, script: &str) -> Result<String> {
        Ok(ask_host(engine, script, &[]))
    }

    fn inherited_variables(&self) -> Vec<(OsString, OsString)> {
        variables::inherited(self)
    }

    fn spawn(&self, sandbox: &Locked, exec: &Exec, streams: Streams, _: &mut Relay) -> Result<Process> {
        programs::spawn(sandbox, self.program(exec, programs::attachment(exec)), exec, streams)
    }

    fn start_terminal(&self, sandbox: &Locked, terminal: &NewTerminal) -> Result<Stream> {
        programs::start_terminal(
            sandbox,
            self.program(terminal.exec, Attachment::Terminal(terminal.size)),
            terminal,
        )
    }

    fn view_terminal(&self, sandbox: &Sandbox, task: Task) -> Result<Option<Stream>> {
        control::open_if_running(sandbox, task)
    }

    fn unpack(
        &self,
        sandbox: &Sandbox,
        archive: File,
        into: &TreePath,
        _: &dyn Fn(&TreePath) -> Result<()>,
    ) -> io::Result<()> {
        programs::unpack(sandbox, archive, into)
    }
}

impl ContainerSpec {
    fn program(&self, exec: &Exec, attachment: Attachment) -> Program {
        let bytes = |text: OsString| text.into_vec().into();
        let env = self.inherited_variables().into_iter().chain(exec.env.iter().cloned());
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        Program {
            argv: exec.argv.iter().cloned().map(bytes).collect(),
            env: env.map(|(name, value)| (bytes(name), bytes(value))).collect(),
            home: bytes(self.working_directory().into()),
            workdir: exec.workdir.clone().map(|workdir| bytes(workdir.into())),
            attachment,
            user: User { uid, gid, groups: Vec::new() },
        }
    }
}
