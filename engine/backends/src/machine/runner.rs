//! Runs a machine's programs, through its supervisor.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use belay_base::error::Result;
use belay_base::path::TreePath;
use belay_history::sandbox::{Engine, Locked, Sandbox};
use belay_history::view::Moment;
use belay_image::account::Account;
use belay_wire::{Attachment, Program, Task};

use super::template;
use crate::machine::spec::MachineSpec;
use crate::output::Relay;
use crate::program::{Exec, NewTerminal, Process, Runner, Streams};
use crate::stream::Stream;
use crate::supervised::{control, programs};

impl Runner for MachineSpec {
    fn working_directory(&self) -> &Path {
        self.image.defaults.workdir()
    }

    /// A machine can do all that [`Exec`] describes.
    fn check(&self, _: &Sandbox, _: &Exec) -> Result<()> {
        Ok(())
    }

    fn ask_untouched(&self, engine: &Engine, script: &str) -> Result<String> {
        template::ask(engine, self, script)
    }

    fn inherited_variables(&self) -> Vec<(OsString, OsString)> {
        Vec::new()
    }

    fn spawn(&self, sandbox: &Locked, exec: &Exec, streams: Streams, _: &mut Relay) -> Result<Process> {
        programs::spawn(
            sandbox,
            program_in_machine(sandbox, exec, programs::attachment(exec))?,
            exec,
            streams,
        )
    }

    fn start_terminal(&self, sandbox: &Locked, terminal: &NewTerminal) -> Result<Stream> {
        programs::start_terminal(
            sandbox,
            program_in_machine(sandbox, terminal.exec, Attachment::Terminal(terminal.size))?,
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

pub fn program_in_machine(sandbox: &Sandbox, exec: &Exec, attachment: Attachment) -> Result<Program> {
    let account =
        exec.user.as_ref().map(|user| Account::find(&sandbox.files(Moment::Now)?, user)).transpose()?;
    let mut program =
        MachineSpec::of(sandbox)?.image.defaults.program(exec.argv.clone(), account.as_ref(), attachment);
    let bytes = |text: OsString| text.into_vec().into();
    program.env.extend(exec.env.iter().cloned().map(|(key, value)| (bytes(key), bytes(value))));
    program.workdir = exec.workdir.clone().map(|workdir| bytes(workdir.into()));
    Ok(program)
}
